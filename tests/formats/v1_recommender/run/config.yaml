run_dir: run
seed: 0
task: recommender
tpu:
  tpu_version: auto
  num_cores: 1
  pod_topology: auto
  num_slices: 1
  enable_xla: true
  xla_optimization_level: none
  mixed_precision: false
  batch_size_per_core: 32
  enable_pod_coordination: false
  memory_optimization: speed
  gradient_compression: false
  prefetch_depth: 2
  experimental_features: false
  simulate: true
mesh:
  data: 1
  fsdp: 1
  tensor: 1
memory: null
optimizer:
  name: adamw
  learning_rate: 0.05
  schedule: constant
  warmup_steps: 0
  warmup: linear
  decay_steps: null
  weight_decay: 0.0
  clip_norm: null
  beta1: 0.9
  beta2: 0.999
train:
  steps: 2
  global_batch_size: 4
  microbatches: 1
  log_every: 1
  eval_every: 500
  checkpoint_every: 500
  keep_checkpoints: 3
  keep_best: null
  max_nonfinite_steps: 10
  profile_steps: []
model:
  head: binary
  num_items: null
  recall_at:
  - 10
  embedding_dim: 4
  bottom_mlp: []
  top_mlp:
  - 4
  dropout_rate: 0.0
  embedding_optimizer: adam
  embedding_learning_rate: 0.1
  sharding: mod
  backend: xla
data:
  train: clicks.jsonl
  eval: null
  label_field: label
  sparse_fields:
  - fields: user
    vocabulary_size: 8
    hashed: false
    combiner: sum
    weight_fields: []
  - fields: tags
    vocabulary_size: 20
    hashed: false
    combiner: mean
    weight_fields: []
  - fields: item
    vocabulary_size: 8
    hashed: false
    combiner: sum
    weight_fields: []
  dense_fields:
  - price
  skip_bad_records: false
  format: null
  encoding: null
  delimiter: null
  quoted: null
  columns: null
