# Predicts a user's next item from those visited, in records such as {"visited": [3, 4], "label": 9}:
#   tpuframe train next_item data.train=train.jsonl data.eval=eval.jsonl
task: recommender
model:
  head: next_item
  embedding_dim: 256
  embedding_learning_rate: 0.002
  top_mlp: [256]
  dropout_rate: 0.3
data:
  sparse_fields:
    - {fields: visited, combiner: sqrtn}
optimizer:
  name: adamw
  learning_rate: 0.005
  weight_decay: 0.3
  schedule: cosine
  warmup_steps: 20
train:
  steps: 750
  global_batch_size: 256
  log_every: 50
  eval_every: 250
