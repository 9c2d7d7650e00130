# Predicts a user's next item from those visited, in records such as {"visited": [3, 4], "label": 9}:
#   tpuframe train next_item data.train=train.jsonl data.eval=eval.jsonl
task: recommender
model:
  head: next_item
  embedding_dim: 64
  top_mlp: [128]
  dropout_rate: 0.3
data:
  sparse_fields:
    - {fields: visited, combiner: sqrtn}
optimizer:
  name: adamw
  learning_rate: 0.003
  schedule: cosine
  warmup_steps: 20
train:
  steps: 600
  global_batch_size: 256
  log_every: 50
  eval_every: 200
