# WMT14 English to German.
# Departs from the paper: it gives no batch size, so 1,024 sentences (about 30,000 tokens a side)
# are ours, and the last checkpoint is scored, not an average of several. See also base.yaml.
extends: base
task: translation
data:
  train: tfds:wmt14_translate/de-en:train
  eval: tfds:wmt14_translate/de-en:test
  source_column: en
  target_column: de
  buckets: 6
train:
  steps: 250_000
  batch_size: 1024
  label_smoothing: 0.1
optimizer:
  learning_rate: 1e-3
  warmup_fraction: 0.032  # 8,000 steps
decode:
  beam_size: 4
  length_penalty: 0.6
