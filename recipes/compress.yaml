# Compresses BERT-base from a hidden size of 768 to 192 by weight-inherited distillation.
# Source: Wu et al. 2023, for the number of steps, the batch (8 GPUs x 120 sequences), both learning rates, the warm-up
# and the interval between rounds.
# Departures: the penalty works differently here, and keeps its default.
# This takes days on several GPUs, needs a large corpus, and has not been run in full. docs/compression.md has settings
# for a short run.
output: runs/compress
model: {name: google-bert/bert-base-uncased}
compress: {width: 192, strategy: dim, every: 500, lr: 5.0e-5}
data:
  train: [../shared/data/en_books]
  max_length: 128
batch: {sequences: 960}
optimizer: {lr: 1.0e-6}
schedule: {warmup: 0.01}
steps: 400000
