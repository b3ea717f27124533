# The second phase of the original BERT-base: the last 10% of the steps, at sequence length 512, after bert_phase1.
# Source: as for bert_phase1. The learning rate follows the last tenth of the source's decay, from 1e-5 to 0, and the
# optimizer state is kept.
# Departures: sentence pairs and masks are new in every epoch.
output: runs/bert_phase2
start: {checkpoint: runs/bert_phase1, restore: optimizer}
data:
  train: [corpus]
  max_length: 512
objective: {name: bert, max_predictions: 80}
batch: {sequences: 256}
optimizer: {name: bertadam, lr: 1.0e-5, betas: [0.9, 0.999], eps: 1.0e-6, weight_decay: 0.01}
schedule: {name: linear, warmup: 0}
steps: 100000
log_every: 100
eval_every: 10000
