# The first and longest phase of ModernBERT-base: 1.7 trillion tokens at sequence length 1,024, at a constant learning rate.
# Source: yamls/modernbert/modernbert-base-pretrain.yaml in AnswerDotAI/ModernBERT.
# Departures: its batch of 4,608 packed sequences is given in tokens. The later phases, which go to length 8,192 and decay
# the learning rate, are replaced by a decay over the last 50B tokens. The source's dropout of 0.1 after attention is off,
# because transformers would apply it to the attention weights too. Gradients are clipped.
output: runs/modernbert
seed: 17
model:
  name: modernbert-base
  overrides: {global_rope_theta: 10000.0} # the published model's 160,000 came with the longer sequences
tokenizer: {name: answerdotai/ModernBERT-base}
data:
  train: [corpus]
  max_length: 1024
objective: {mask_rate: 0.3}
batch: {tokens: 4718592, ramp: 50B tokens, ramp_from: 0.1667} # from the source's 96 sequences per GPU, on 8 GPUs
optimizer:
  name: stable_adamw
  lr: 8.0e-4
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 1.0e-5
  independent_decay: true
schedule: {name: wsd, warmup: 3B tokens, decay: 50B tokens}
tokens: 1719B
log_every: 100
eval_every: 4000
