# The first phase of the original BERT-base: 90% of the steps, at sequence length 128. Run bert_phase2 afterwards.
# Source: Devlin et al. 2019, as the model card of google-bert/bert-base-uncased gives it. The limit of 20 predictions,
# Adam without bias correction and the shape of the schedule come from Google's scripts.
# Departures: the source has one linear decay over both phases, so its learning rate is 1e-5 where this one reaches 0.
# Sentence pairs and masks are new in every epoch, where Google preprocessed ten copies.
output: runs/bert_phase1
model: {name: bert-base}
tokenizer: {name: google-bert/bert-base-uncased}
data:
  train: [corpus] # the source's: BookCorpus and English Wikipedia
  max_length: 128
objective: {name: bert, max_predictions: 20}
batch: {sequences: 256}
optimizer: {name: bertadam, lr: 1.0e-4, betas: [0.9, 0.999], eps: 1.0e-6, weight_decay: 0.01}
schedule: {name: linear, warmup: 10000, decay_from_start: true}
steps: 900000
log_every: 100
eval_every: 10000
