# A small ModernBERT for 30 minutes on two CPU cores. docs/recipes.md has its results.
# The number of steps suits 5,000 tokens/s. Scale it by the throughput that the run shows.
output: runs/cpu_30min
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
