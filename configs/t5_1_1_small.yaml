# The T5 1.1 pretraining recipe for Small. Set data.train, and a slice from tpu/.
extends: t5_1_1_base.yaml
model:
  preset: t5-1.1-small
