# Goes on with span corruption from a published model, on text of your own:
#   tpuframe train continue_pretraining model.pretrained=google/t5-v1_1-base data.train=corpus/
tpu:
  batch_size_per_core: 16
model:
  preset: null  # model.pretrained brings the shape and the tokenizer.
  dropout_rate: 0.0
loss:
  z_loss: 1e-4
optimizer:
  learning_rate: 1e-3  # Where T5 1.1's own schedule ends.
  schedule: wsd
  warmup_steps: 100
train:
  steps: 10_000
  log_every: 100
  eval_every: 1000
  checkpoint_every: 1000
