# A plain masked LM on novels. cpu_30min is compared with it, and benchmarks/throughput.py times it.
output: runs/baseline
model: {name: modernbert-mini}
tokenizer: {vocab_size: 8192, lowercase: true}
data:
  train: [../shared/data/en_books]
  max_length: 64
objective: {mask_rate: 0.4}
batch: {sequences: 32}
# With little weight decay the weights grow much larger, and the model fine-tunes badly.
optimizer: {name: muon, lr: 2.0e-3, weight_decay: 0.3}
schedule: {name: wsd, warmup: 0.05, decay: 0.4}
steps: 4300
log_every: 50
eval_every: 1000
