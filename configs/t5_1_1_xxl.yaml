# The T5 1.1 pretraining recipe for XXL. Set data.train, and a slice from tpu/.
extends: t5_1_1_base.yaml
tpu:
  batch_size_per_core: 8
  memory_optimization: memory
model:
  preset: t5-1.1-xxl
