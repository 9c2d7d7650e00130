task: tests.pods.toy:job
tpu: {xla_optimization_level: none, mixed_precision: false, prefetch_depth: 0}
optimizer: {name: adamw, learning_rate: 0.01, schedule: constant, warmup_steps: 0}
train: {steps: 40, global_batch_size: 8, log_every: 1, checkpoint_every: 5}
