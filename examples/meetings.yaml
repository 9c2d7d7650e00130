# Answers queries about whole meetings, as in QMSum. See docs/long-inputs.md.
extends: finetune
data:
  unnest: queries  # One example for each query, which also sees its meeting's fields.
  input_template: "{query}\n\n{transcript}"
  target_field: answer
  input_length: 49152
  target_length: 512
  overlong: error
tpu:
  memory_optimization: memory
train:
  global_batch_size: 8
  microbatches: 8  # One meeting at a time, which `auto` splits over the devices.
  steps: 500
generate:
  max_new_tokens: 256
