# A tiny T5 that learns to fill gaps in Python's documentation, in about a minute on a CPU.
tpu:
  mixed_precision: false  # CPUs are faster in float32.
  memory_optimization: speed
  batch_size_per_core: 16
model:
  preset: tiny
data:
  train: builtin:python_docs
  eval: builtin:python_docs_eval
  input_length: 128
optimizer:
  learning_rate: 0.05
  warmup_steps: 30
train:
  steps: 200
  eval_every: 100
  checkpoint_every: 100
eval:
  samples: 3
