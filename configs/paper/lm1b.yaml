# Language modelling on the One Billion Word benchmark.
# Departs from the paper: it gives no batch size, nor the shape of the convolution, which here is
# three tokens wide in the feed-forward's first layer. Subword perplexity depends on the tokenizer,
# so compare word_perplexity across implementations. See also base.yaml.
extends: base
task: language_modeling
model:
  feed_forward: convolutional
data:
  train: tfds:lm1b:train
  eval: tfds:lm1b:test
  packing: true
train:
  steps: 300_000
  batch_size: 128
  eval_every: 50_000
optimizer:
  name: adafactor
  learning_rate: 0.01
  warmup_fraction: 0.03333  # 10,000 steps
