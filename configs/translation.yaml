# Translation on a laptop: data.train=SOURCE_FILE,TARGET_FILE, or a table with source and target.
task: translation
model:
  size: tiny
  num_layers: 3
  attention: random
  position_bias: recency
  position_embedding: sinusoidal
  activation: relu
  max_length: 64
  dropout: 0.1
tokenizer:
  kind: sentencepiece
  vocab_size: 4000
data:
  buckets: 6
train:
  steps: 5000
  batch_size: 64
  label_smoothing: 0.1
  eval_every: 1000
optimizer:
  schedule: linear
  warmup_fraction: 0.1
  final_fraction: 0.02
  beta2: 0.98
decode:
  beam_size: 4
