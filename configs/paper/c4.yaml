# Pre-training T5-base on C4 by span corruption.
# Departs from the paper: the vocabulary is trained on C4 unless tokenizer.path gives T5's; T5's
# relative bias is off for every variant, so positions are learned embeddings; the logits are
# scaled, where T5 folds that into its initialisation; and the rate rises over the first 10,000
# steps, where T5 holds it. See also base.yaml.
# The paper's later version seems to add a mixture's parts without weights: model.mixing=sum.
# It needs a prepared TFDS copy of C4, or the Hub's files as its data: see docs/data.md.
extends: base
task: span_corruption
model:
  size: large
  position_embedding: learned
  embedding_scale: output
  norm: rms
  use_bias: false
  max_length: 512
  max_target_length: 114
tokenizer:
  vocab_size: 32100
data:
  train: tfds:c4/en:train
  eval: tfds:c4/en:validation
  eval_limit: 8192
train:
  steps: 524_288
  batch_size: 128
optimizer:
  name: adafactor
  learning_rate: 0.01
  warmup_fraction: 0.019073  # 10,000 steps
