# T5 1.1 XXL on a v5e 16x16 slice, at the original 2,048 rows a step. Set data.train.
extends: [t5_1_1_base.yaml, tpu/v5e-256.yaml]
tpu:
  batch_size_per_core: 8
  memory_optimization: memory
model:
  preset: t5-1.1-xxl
