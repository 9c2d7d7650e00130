# T5 1.1 XXL on a v5p 4x4x4 slice, at the original 2,048 rows a step. Set data.train.
extends: [t5_1_1_base.yaml, tpu/v5p-128.yaml]
tpu:
  batch_size_per_core: 16
  memory_optimization: memory
model:
  preset: t5-1.1-xxl
