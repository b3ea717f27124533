# A small ModernBERT for two hours on two CPU cores with native bf16. docs/recipes.md has its results and its reasons.
# `pretrain plan --config cpu_2h --budget "2 hours"` fits its length to another machine.
output: runs/cpu_2h
model:
  name: modernbert-mini
  overrides:
    num_hidden_layers: 6
    hidden_size: 256
    intermediate_size: 384
    num_attention_heads: 8
    local_attention: 16
    global_rope_theta: 1000
    local_rope_theta: 100
tokenizer: {vocab_size: 8192, lowercase: true, straight_quotes: true, character_coverage: 0.9999}
data:
  train: [../shared/data/en_wiki, ../shared/data/en_books]
  max_length: 64
objective: {mask_rate: 0.4, mask_share: 0.9, random_share: 0.05}
batch: {tokens: 16384}
# With little weight decay the weights grow much larger, and the model fine-tunes badly.
optimizer: {name: muon, lr: 4.0e-3, weight_decay: 0.15}
schedule: {name: wsd, decay: 100%}
tokens: 60M # of the last phase
phases:
  - name: causal
    tokens: 16M
    data: {max_length: 32}
    objective: {name: lm}
    schedule: {name: constant_with_warmup, warmup: 0.12}
  - name: short
    tokens: 15M
    data: {max_length: 32}
    schedule: {name: constant_with_warmup, warmup: 0}
  - name: decay
    objective: {final_mask_rate: 0.15}
    schedule: {warmup: 0}
log_every: 50
eval_every: 1000
