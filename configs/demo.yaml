# A Random Synthesizer learns the Python manual, with no download, in about two minutes.
model:
  size: tiny
  num_layers: 3
  attention: random
  position_bias: recency
  max_length: 64
data:
  train: builtin:python_manual
train:
  steps: 1500
  batch_size: 12
decode:
  temperature: 0.7
  max_new_tokens: 400
