# Dialogue on PersonaChat, from ParlAI's text files, for TFDS has no builder of it.
# Departs from the paper: it gives no lengths, batch size, optimizer or decoding, which are ours.
# METEOR and embedding similarity are not computed. See also base.yaml.
extends: base
task: dialogue
model:
  size: small
  max_length: 512
  max_target_length: 64
data:
  train: personachat/train_self_original.txt
  eval: personachat/valid_self_original.txt
train:
  steps: 20_000
  batch_size: 128
  label_smoothing: 0.1
  eval_every: 2000
optimizer:
  learning_rate: 1.4e-3
  warmup_fraction: 0.4  # 8,000 steps
decode:
  beam_size: 4
