# Dialogue on a laptop: data.train=FILE, in ParlAI's text form or a table with source and target.
extends: translation
task: dialogue
model:
  num_layers: 2
  max_length: 192
  max_target_length: 32
data:
  buckets: 3
train:
  steps: 2000
  batch_size: 16
  eval_every: 250
decode:
  long_prompt: window
