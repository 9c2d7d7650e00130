# Click prediction on made-up data, which needs no download. docs/recommender.md has every key.
task: recommender
model:
  head: binary
  embedding_dim: 16
  embedding_learning_rate: 0.05
data:
  train: builtin:clicks
  eval: builtin:clicks_eval
  sparse_fields:
    - user
    - {fields: [item, history], combiner: mean}  # two features that share one table
  dense_fields: [price]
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
