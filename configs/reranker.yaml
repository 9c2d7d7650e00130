# Trains a monoT5 reranker, on a query, its positive and a list of negatives:
#   tpuframe train reranker model.pretrained=google/flan-t5-small data.train=lists.jsonl
extends: finetune
tpu:
  batch_size_per_core: 8  # Queries. Each brings up to 1 + data.max_negatives inputs.
data:
  objective: rerank
  negative_field: negatives  # As `tpuframe search` writes them.
  input_length: 512  # Of a query and a document together.
  inherit: []
optimizer:
  learning_rate: 2e-4
eval:
  samples: 0
