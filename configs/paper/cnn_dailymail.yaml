# Summarization of CNN/DailyMail.
# Departs from the paper: it gives no lengths, optimizer or decoding. Articles are cut to 1,024
# tokens and summaries to 128, and the rest is as for translation. See also base.yaml.
extends: base
task: summarization
model:
  max_length: 1024
  max_target_length: 128
data:
  train: tfds:cnn_dailymail:train
  eval: tfds:cnn_dailymail:test
  source_column: article
  target_column: highlights
train:
  steps: 300_000
  batch_size: 128
  label_smoothing: 0.1
optimizer:
  learning_rate: 1e-3
  warmup_fraction: 0.02667  # 8,000 steps
decode:
  beam_size: 4
