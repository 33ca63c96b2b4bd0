# The recovery that `convert` runs. Some defaults for a language model replace these: see
# docs/conversion.md.
train:
  steps: 200
  log_every: 10
  checkpoint_every: 100
optimizer:
  learning_rate: 2e-4
  schedule: linear
  warmup_fraction: 0.1
  weight_decay: 0
