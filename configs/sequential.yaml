# Predicts each user's next item from a log with the fields user, item and time:
#   tpuframe train sequential data.train=events.csv
task: sequential
tpu:
  mixed_precision: false  # CPUs are faster in float32.
  memory_optimization: speed
optimizer:
  name: adamw
  learning_rate: 0.003
  weight_decay: 0.1
  schedule: cosine
  warmup_steps: 50
train:
  epochs: 25
  global_batch_size: 32
  log_every: 50
  eval_every: 500
