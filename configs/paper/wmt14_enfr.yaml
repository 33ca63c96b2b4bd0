# WMT14 English to French.
# Departs from the paper as wmt14_ende.yaml does.
extends: wmt14_ende
data:
  train: tfds:wmt14_translate/fr-en:train
  eval: tfds:wmt14_translate/fr-en:test
  target_column: fr
