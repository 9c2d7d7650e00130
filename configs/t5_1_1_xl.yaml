# The T5 1.1 pretraining recipe for XL. Set data.train, and a slice from tpu/.
extends: t5_1_1_base.yaml
tpu:
  batch_size_per_core: 8
model:
  preset: t5-1.1-xl
