# pod_1b_hub at length 8,192, with one global layer in four and no weight tied to a position.
extends: pod_1b_hub
model:
  attention: [local_gated, local_gated, local_gated, dot_product]
  num_kv_heads: 8
  position_embedding: rotary
  max_length: 8192
  sinks: 1
train:
  steps: 12_500  # The same number of tokens, with the same 256 rows a step.
  eval_every: 250
  checkpoint_every: 125
data:
  eval_limit: 512
