# Today's Transformer baseline, with Qwen 3's block, on the data and budget of tiny_shakespeare.
model:
  size: tiny
  attention: dot_product
  max_length: 64
  position_embedding: rotary
  num_kv_heads: 2
  query_key_norm: true
  norm: rms
  feed_forward: gated
  activation: silu
  # Three matrices of this width have about as many weights as a plain layer's two.
  feed_forward_width: 344
data:
  train: tfds:tiny_shakespeare:train
  eval: tfds:tiny_shakespeare:validation
train:
  steps: 2000
  batch_size: 12
decode:
  temperature: 0.8
  max_new_tokens: 400
