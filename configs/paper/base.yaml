# What the published set-ups share: Tensor2Tensor's base Transformer. The others extend it.
# Departs from the paper, in all of them: SentencePiece BPE stands in for the original subwords,
# batches are counted in rows, compute is bfloat16, and dropout is on the embeddings and the
# residual branches only.
model:
  size: base
  attention: random
  position_bias: none
  position_embedding: sinusoidal
  activation: relu
  use_bias: true
  max_length: 256
  dropout: 0.1
  dtype: bfloat16
  scan: true
tokenizer:
  kind: sentencepiece
  vocab_size: 32768
train:
  log_every: 100
  eval_every: 5000
  checkpoint_every: 5000
optimizer:
  schedule: inverse_sqrt
  table_multiplier: 1
  weight_decay: 0
  clip_norm: null
  beta2: 0.997
  epsilon: 1e-9
