# A character-level language model at nanoGPT's CPU size and budget.
model:
  size: tiny
  attention: random
  position_bias: recency
  max_length: 64
data:
  train: tfds:tiny_shakespeare:train
  eval: tfds:tiny_shakespeare:validation
train:
  steps: 2000
  batch_size: 12
decode:
  temperature: 0.8
  max_new_tokens: 400
