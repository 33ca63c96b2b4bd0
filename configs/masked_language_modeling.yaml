# BERT's pre-training on a laptop: data.train=FILE, any running text.
task: masked_language_modeling
model:
  size: micro
  attention: random
  max_length: 128
tokenizer:
  kind: sentencepiece
  vocab_size: 4000
train:
  steps: 2000
  batch_size: 16
  eval_every: 250
optimizer:
  learning_rate: 2e-3
