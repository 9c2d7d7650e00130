# The T5 1.1 pretraining recipe. Set data.train, and a slice from tpu/.
# Google's runs took 2,048 rows a step for a million steps.
tpu:
  batch_size_per_core: 16
  gradient_compression: true
model:
  preset: t5-1.1-base
  dropout_rate: 0.0
data:
  tokenizer: google-t5/t5-small  # All English T5 models share this vocabulary.
loss:
  z_loss: 1e-4
optimizer:
  warmup: constant  # With the other defaults, 1 / sqrt(max(step, 10,000)).
train:
  steps: 1_000_000
  log_every: 100
  eval_every: 5000
  checkpoint_every: 1000
