# Task-adaptive pretraining: DistilBERT on the text of BANKING77's training set, without its labels.
output: runs/banking
model: {name: distilbert/distilbert-base-uncased}
data:
  train: [../shared/data/labelled/banking77_train.jsonl]
  max_length: 64
batch: {sequences: 64}
optimizer: {lr: 1.0e-4}
epochs: 5
log_every: 50
eval_every: 1000
