# Trains a model's encoder as an embedder, on a query and its positive, {"input": ..., "target": ...}:
#   tpuframe train embedder model.pretrained=google-t5/t5-small data.train=pairs.jsonl
# For hard negatives, name their field with data.negative_field.
extends: finetune
tpu:
  batch_size_per_core: 32  # A larger batch gives each query more negatives.
data:
  objective: contrastive
  input_length: 256
  target_length: null  # Documents may be as long as queries.
  inherit: []
optimizer:
  learning_rate: 2e-4
eval:
  samples: 0
