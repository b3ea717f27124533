# BERT's own recipe, in the time of cpu_30min and with its text, tokenizer, depth and width.
# The learning rate and the batch are scaled for so short a run: BERT's 1e-4 and 256 sequences were for a million steps.
output: runs/bert
model: {name: bert-mini}
tokenizer: {vocab_size: 6144, lowercase: true, straight_quotes: true, character_coverage: 0.9999}
data:
  train: [../shared/data/en_wiki, ../shared/data/en_books]
  max_length: 64
objective: {mask_rate: 0.15}
batch: {tokens: 4096}
optimizer: {name: adamw, lr: 1.0e-3, weight_decay: 0.01}
schedule: {name: linear, warmup: 0.1}
tokens: 34M
log_every: 100
eval_every: 2000
