# pod_1b, on C4's files from the Hugging Face Hub.
extends: pod_1b
data:
  train: hf:allenai/c4/en/c4-train.*.json.gz
  eval: hf:allenai/c4/en/c4-validation.00000-of-00008.json.gz
