extends: quickstart
model:
  encoder_spec: examples.moe:with_experts
  decoder_spec: examples.moe:with_experts
mesh:
  rules: {expert: tensor}
tpu:
  memory_optimization: custom
memory:
  remat: minimal
  scan_layers: true
