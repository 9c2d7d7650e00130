run_dir: run
tpu: {mixed_precision: false, simulate: true, num_cores: 1, xla_optimization_level: none, memory_optimization: speed}
task: sequential
model: {d_model: 8, d_ff: 8, num_layers: 1, max_length: 5, negatives: 6, recall_at: [1, 3]}
data: {train: events.csv}
optimizer: {name: adamw, learning_rate: 0.05, weight_decay: 0.1, schedule: constant, warmup_steps: 0}
train: {steps: 2, global_batch_size: 4, log_every: 1}
