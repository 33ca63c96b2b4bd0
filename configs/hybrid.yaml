# `modern` with three local layers to one global, on subwords of a text that you name.
extends: modern
model:
  attention: [local_gated, local_gated, local_gated, dot_product]
  max_length: 512
  feed_forward_width: 342  # This gives it as many parameters as `modern`.
tokenizer:
  kind: sentencepiece
  vocab_size: 2048
data:
  train: builtin:python_manual
train:
  steps: 1000
  batch_size: 4
optimizer:
  name: muon
  schedule: wsd
  cooldown_fraction: 0.4
  final_fraction: 0
  learning_rate: 0.012
