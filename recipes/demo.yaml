# What `make demo` trains: a small ModernBERT, for a minute or two, on Python's documentation.
output: runs/demo
model: {name: modernbert-mini}
tokenizer: {vocab_size: 4096, lowercase: true}
data:
  train: [runs/python-docs.jsonl] # written by `python -m pretrain.demo`
  max_length: 64
  holdout: 0.02
objective: {mask_rate: 0.4}
batch: {sequences: 32}
optimizer: {name: muon, lr: 4.0e-3}
schedule: {name: wsd, warmup: 0.05, decay: 0.4}
steps: 500
log_every: 50
eval_every: 250
