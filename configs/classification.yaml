# Classification on a laptop: data.train=FILE, a table with the columns text and label.
task: classification
model:
  size: micro
  attention: factorized_random
  position_bias: recency
  position_embedding: none
  max_length: 128
  dropout: 0.3
tokenizer:
  kind: sentencepiece
  vocab_size: 8000
data:
  buckets: 3
train:
  steps: 1200
  batch_size: 32
  label_smoothing: 0.1
  eval_every: 300
optimizer:
  learning_rate: 5e-3
  schedule: linear
  final_fraction: 0
decode:
  long_prompt: window
