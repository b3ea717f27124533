output: finetuned
data:
  train: [labelled.jsonl]
  max_length: 16
  holdout: 0.25
  cache: cache
batch: {sequences: 8}
optimizer: {lr: 0.03}
steps: 8
log_every: 1
eval_every: 4
checkpoint: {keep: 1}
deepspeed: zero0_fp32
device: cpu
