run_dir: run
tpu: {mixed_precision: false, simulate: true, num_cores: 1, xla_optimization_level: none, memory_optimization: speed}
task: recommender
model: {embedding_dim: 4, bottom_mlp: [], top_mlp: [4], embedding_learning_rate: 0.1}
data:
  train: clicks.jsonl
  sparse_fields:
    - {fields: user, vocabulary_size: 8}
    - {fields: tags, vocabulary_size: 20, combiner: mean}
    - {fields: item, vocabulary_size: 8}
  dense_fields: [price]
optimizer: {name: adamw, learning_rate: 0.05, schedule: constant, warmup_steps: 0}
train: {steps: 2, global_batch_size: 4, log_every: 1}
