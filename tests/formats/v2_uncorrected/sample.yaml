run_dir: run
tpu: {mixed_precision: false, simulate: true, num_cores: 1, xla_optimization_level: none, memory_optimization: speed}
model: {preset: tiny, d_model: 8, d_ff: 8, d_kv: 4, num_heads: 2, num_encoder_layers: 1, num_decoder_layers: 1}
data: {train: set, eval: set, objective: seq2seq, input_length: 16, target_length: 16}
optimizer: {learning_rate: 0.1, warmup_steps: 1}
train: {steps: 2, global_batch_size: 4, log_every: 1}
