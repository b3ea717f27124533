# run/ is this experiment after 4 steps on two ranks with ZeRO-3, stopped by a callback. Never write it again.
output: run
model:
  name: bert-tiny
  overrides:
    {hidden_size: 8, num_attention_heads: 2, intermediate_size: 8, num_hidden_layers: 1, max_position_embeddings: 24,
     hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
tokenizer: {name: vocab.txt}
data: {train: corpus.jsonl, max_length: 24, cache: cache}
batch: {sequences: 8}
optimizer: {lr: 0.03}
steps: 10
log_every: 1
deepspeed: {zero_optimization: {stage: 3}}
device: cpu
