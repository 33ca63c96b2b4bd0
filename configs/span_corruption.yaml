# T5's pre-training on a laptop: data.train=FILE, any running text.
extends: translation
task: span_corruption
model:
  num_layers: 2
  max_length: 128
  max_target_length: 32
train:
  steps: 2000
  batch_size: 16
  label_smoothing: 0
  eval_every: 250
decode:
  beam_size: 1
