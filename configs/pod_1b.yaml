# A language model of about 1B parameters for a TPU pod, on a prepared TFDS copy of C4.
model:
  size: xl
  attention: random
  max_length: 1024
  dtype: bfloat16
  scan: true
  remat: true
tokenizer:
  kind: sentencepiece
  vocab_size: 32000
data:
  train: tfds:c4/en:train
  eval: tfds:c4/en:validation
  eval_limit: 4096
train:
  steps: 100_000
  batch_size: 256
  eval_every: 2000
  checkpoint_every: 1000
optimizer:
  learning_rate: 3e-4
  warmup_fraction: 0.02
  beta2: 0.95
parallel:
  fsdp: all
