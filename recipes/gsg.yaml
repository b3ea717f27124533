# Gap-sentence generation on English books, with the objective's tiny preset.
output: runs/gsg
objective: {name: gsg}
tokenizer: {vocab_size: 8192}
data:
  train: [../shared/data/en_books]
  max_length: 128
batch: {sequences: 32}
optimizer: {lr: 1.0e-3}
steps: 1000
eval_every: 200
