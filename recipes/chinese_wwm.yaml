# Continued pretraining of Google's Chinese BERT with whole-word masking. jieba, from the extra `all`, finds the words.
# Source: RoBERTa-wwm-ext in the model comparison of ymcui/Chinese-BERT-wwm (Cui et al.): BERT's weights, AdamW, and a
# million steps of 384 sequences of length 512. As in RoBERTa, there is no next-sentence loss.
# Departures: the source gives no learning rate or warm-up, so these are BERT's. It segmented words with LTP.
output: runs/chinese_wwm
model: {name: google-bert/bert-base-chinese}
data:
  train: [corpus] # the source's: 5.4B tokens of Wikipedia and other text
  max_length: 512
objective: {masking: word, segmenter: jieba}
batch: {sequences: 384}
optimizer: {name: adamw, lr: 1.0e-4}
schedule: {name: linear, warmup: 10000}
steps: 1000000
log_every: 100
eval_every: 10000
