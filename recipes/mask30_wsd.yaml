# BERT-base on a budget: a mask rate of 30%, and a learning rate that stays constant until the last tenth of the run, so
# that the run can be extended.
# Source: MosaicBERT's mosaic-bert-base-uncased.yaml in mosaicml/examples, for the learning rate, the batch size, the
# length, the masking and the optimizer.
# Departures: the model is a stock BERT, without ALiBi or gated layers. The source decays linearly to 2% after its
# warm-up. The stable phase and the length of the decay are our choice, and are not tuned. Gradients are clipped.
output: runs/mask30_wsd
seed: 17
model:
  name: bert-base
  overrides: {attention_probs_dropout_prob: 0.0}
tokenizer: {name: google-bert/bert-base-uncased}
data:
  train: [corpus] # the source's: C4
  max_length: 128
objective: {mask_rate: 0.3}
batch: {sequences: 4096}
# The source's weight decay does not scale with the peak learning rate.
optimizer: {name: adamw, lr: 5.0e-4, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 1.0e-5, independent_decay: true}
schedule: {name: wsd, warmup: 0.06, decay: 0.1}
steps: 70000
eval_every: 2000
checkpoint: {keep_every: 63000} # where the decay begins, so that a longer run can branch from there
