run_dir: run
seed: 0
task: t5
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
  preset: tiny
  pretrained: null
  checkpoint: latest
  spec: auto
  vocab_size: 384
  d_model: 8
  d_ff: 8
  d_kv: 4
  num_heads: 2
  num_encoder_layers: 1
  num_decoder_layers: 1
  feed_forward: gated-gelu
  tie_embeddings: false
  scale_decoder_outputs: false
  dropout_rate: 0.0
  norm_epsilon: 1.0e-06
  relative_buckets: 32
  relative_max_distance: 128
data:
  train: pairs.jsonl
  eval: null
  objective: seq2seq
  tokenizer: vocabulary
  input_length: 16
  target_length: 16
  text_field: text
  input_field: input
  target_field: target
  pack: false
  prefix: ''
  noise_density: 0.15
  mean_span_length: 3.0
  overlong: truncate
  skip_bad_records: false
  workers: 0
  format: null
  encoding: null
  delimiter: null
  quoted: null
  columns: null
loss:
  z_loss: 0.0
  label_smoothing: 0.0
lora:
  rank: null
  alpha: 16.0
  targets:
  - q
  - k
  - v
  - o
generate:
  max_new_tokens: null
  beams: 1
  length_penalty: 1.0
  temperature: null
  top_k: null
  top_p: null
eval:
  metrics: []
  max_examples: null
  samples: 0
