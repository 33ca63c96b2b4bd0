# Summarization on a laptop: data.train=FILE, a table with the columns source and target.
extends: translation
task: summarization
model:
  num_layers: 2
  max_length: 256
  max_target_length: 64
data:
  buckets: 2
train:
  steps: 2000
  batch_size: 16
  eval_every: 250
decode:
  long_prompt: window
