# One multi-task fine-tune of the C4 model on GLUE and SuperGLUE.
# Departs from the paper: SQuAD is not in the mixture; rows are bucketed, not packed, so a batch
# has fewer tokens; and scores are on the validation sets. See also c4.yaml.
extends: c4
task: glue+super_glue
init_from: runs/c4
data:
  train: null
  eval_limit: null
train:
  steps: 100_000
  freeze: [embedding/*]
optimizer:
  learning_rate: 1e-3
  schedule: constant
  warmup_fraction: 0
