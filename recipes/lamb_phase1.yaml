# The first phase of BERT-large with LAMB, which takes 8,601 very large steps in all. Run lamb_phase2 afterwards.
# Source: NVIDIA's DeepLearningExamples, PyTorch/LanguageModeling/BERT/scripts/configs/pretrain_config.sh (8 GPUs x 8,192
# sequences), and its square-root schedule.
# Departures: sentence pairs and masks are new in every epoch, where NVIDIA preprocessed five copies. The learning rate
# ends at 1e-7, not 0. The precision is the fastest that the hardware supports.
output: runs/lamb_phase1
seed: 42
model: {name: bert-large}
tokenizer: {name: google-bert/bert-large-uncased}
data:
  train: [corpus] # the source's: BookCorpus and English Wikipedia
  max_length: 128
objective: {name: bert, max_predictions: 20}
batch: {sequences: 65536}
optimizer: {name: lamb, lr: 6.0e-3}
schedule: {name: polynomial, power: 0.5, warmup: 0.2843, decay_from_start: true}
steps: 7038
log_every: 1
eval_every: 200
