# bert-mini on three million words of English novels: a first real run, small enough for two CPU cores.
output: runs/en_books
model: {name: bert-mini}
tokenizer: {name: google-bert/bert-base-uncased}
data:
  train: [../shared/data/en_books]
  max_length: 128
batch: {sequences: 32}
optimizer: {name: muon, lr: 2.0e-3}
schedule: {name: linear, warmup: 0.06}
steps: 600
eval_every: 200
checkpoint: {every: 200, keep: 3}
