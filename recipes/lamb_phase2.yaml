# The second phase of BERT-large with LAMB: sequence length 512 and a second warm-up, after lamb_phase1.
# Source: as for lamb_phase1 (8 GPUs x 4,096 sequences).
# Departures: those of lamb_phase1. Only the weights are loaded, so the optimizer state starts from zero.
output: runs/lamb_phase2
seed: 42
start: {checkpoint: runs/lamb_phase1}
data:
  train: [corpus]
  max_length: 512
objective: {name: bert, max_predictions: 80}
batch: {sequences: 32768}
optimizer: {name: lamb, lr: 4.0e-3}
schedule: {name: polynomial, power: 0.5, warmup: 0.128, decay_from_start: true}
steps: 1563
log_every: 1
eval_every: 200
