# Continued masked-LM pretraining of RoBERTa on the text of one domain.
# Source: the batch size, the learning rate and the number of steps are DAPT's (Gururangan et al. 2020), from
# ADAPTIVE_PRETRAINING.md in allenai/dont-stop-pretraining. For its TAPT, on the few texts of one task, add:
#   --steps null --epochs 100 --batch.sequences 256 --optimizer.lr 1e-4
# Departures: the source sets no betas, eps, weight decay or warm-up. The first three are those of RoBERTa's pretraining,
# and the warm-up is our default. tokenizer.learn_words would add the domain's words, which the source does not do.
output: runs/domain_adaptation
model: {name: FacebookAI/roberta-base}
data:
  train: [corpus]
  max_length: 512
batch: {sequences: 2048}
optimizer: {name: adamw, lr: 5.0e-4, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 0.01}
schedule: {name: linear, warmup: 0.06}
steps: 12500
eval_every: 500
checkpoint: {keep_best: true}
