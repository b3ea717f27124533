# The short run from which the trials in docs/recipes.md depart.
output: runs/trials
model: {name: modernbert-mini}
tokenizer: {vocab_size: 8192, lowercase: true}
data:
  train: [../shared/data/en_wiki, ../shared/data/en_books]
  max_length: 64
  holdout: 0.005
objective: {mask_rate: 0.4}
batch: {tokens: 4096}
optimizer: {name: muon, lr: 4.0e-3, weight_decay: 0.15}
schedule: {name: wsd, warmup: 0.05, decay: 0.6}
tokens: 5M
log_every: 50
eval_every: 100000
