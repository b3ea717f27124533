# What `make demo` trains: a tiny ModernBERT on the documentation that Python ships, in a minute or two.
output: runs/demo
model: {name: modernbert-tiny}
tokenizer: {vocab_size: 4096, lowercase: true}
data:
  train: [runs/python-docs.jsonl] # written by `python -m pretrain.tools.demo`
  max_length: 64
  holdout: 0.02
objective: {mask_rate: 0.25}
batch: {sequences: 32}
optimizer: {name: muon, lr: 6.0e-3}
schedule: {name: wsd, warmup: 0.05, decay: 0.4}
steps: 500
log_every: 50
eval_every: 250
