output: compressed
data:
  train: [a.jsonl]
  max_length: 16
  holdout: 0.1
  cache: cache
batch: {sequences: 8}
optimizer: {lr: 0.03}
steps: 8
log_every: 1
eval_every: 4
checkpoint: {keep: 1}
deepspeed: zero0_fp32
device: cpu
model: {name: finished/model}
compress: {width: 4, every: 0.03125, penalty: 0.08333333333333333}
