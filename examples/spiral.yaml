task: examples.spiral:make_job
task_args:
  width: 64
optimizer:
  name: adamw
  learning_rate: 0.01
  schedule: constant
  warmup_steps: 0
train:
  steps: 200
  global_batch_size: 128
  log_every: 50
  eval_every: 100
