# Classification together with masked LM on BANKING77, with the objective's tiny preset.
output: runs/cls_mlm
objective: {name: cls_mlm}
tokenizer: {vocab_size: 8192}
data:
  train: [../shared/data/labelled/banking77_train.jsonl]
  eval: [../shared/data/labelled/banking77_test.jsonl]
  max_length: 128
batch: {sequences: 32}
optimizer: {lr: 1.0e-3}
steps: 1000
eval_every: 200
