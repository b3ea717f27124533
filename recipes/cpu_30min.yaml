# A small ModernBERT for 30 minutes on two CPU cores with native bf16. docs/recipes.md has its results and its reasons.
# `pretrain plan --config cpu_30min --budget "30 minutes"` fits its length to another machine.
output: runs/cpu_30min
model:
  name: modernbert-mini
  overrides:
    hidden_size: 256
    intermediate_size: 384
    num_attention_heads: 8
    local_attention: 16
    global_rope_theta: 1000
    local_rope_theta: 100
tokenizer: {vocab_size: 6144, lowercase: true, straight_quotes: true, character_coverage: 0.9999}
data:
  train: [../shared/data/en_wiki, ../shared/data/en_books]
  max_length: 64
objective: {mask_rate: 0.4, final_mask_rate: 0.2, mask_share: 0.9, random_share: 0.05}
batch: {tokens: 8192}
# With little weight decay the weights grow much larger, and the model fine-tunes badly.
optimizer: {name: muon, lr: 4.0e-3, weight_decay: 0.15}
schedule: {name: wsd, decay: 0.8}
steps: 3308 # of the masked phase, about 27M tokens
phases:
  - name: causal
    tokens: 6M
    objective: {name: lm}
    schedule: {name: constant_with_warmup, warmup: 0.15}
  - name: masked
    schedule: {warmup: 0}
log_every: 50
eval_every: 1000
