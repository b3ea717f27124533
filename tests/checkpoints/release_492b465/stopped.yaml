output: stopped
data:
  train: [a.jsonl, b.jsonl]
  max_length: 16
  holdout: 0.1
  cache: cache
  weights: [2, 1]
batch: {sequences: 8}
optimizer: {lr: 0.03}
steps: 8
log_every: 1
eval_every: 4
checkpoint: {keep: 1}
deepspeed: zero0_fp32
device: cpu
model:
  name: electra-tiny
  overrides: {hidden_size: 8, num_attention_heads: 2, intermediate_size: 8, num_hidden_layers: 1,
    max_position_embeddings: 16, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0,
    embedding_size: 8}
tokenizer: {name: vocab.txt}
objective: {name: electra, disentangled: true, generator_size: 0.5, short_seq_prob: 0.1}
