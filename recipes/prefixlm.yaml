# A prefix LM that continues NTREX's English with its German, with the objective's tiny preset.
output: runs/prefixlm
objective: {name: prefixlm}
tokenizer: {vocab_size: 8192}
data:
  train: [../shared/data/parallel/ntrex_en_de_fr_zh.jsonl]
  text_column: en
  target_column: de
  max_length: 128
batch: {sequences: 32}
optimizer: {lr: 1.0e-3}
steps: 1000
eval_every: 200
