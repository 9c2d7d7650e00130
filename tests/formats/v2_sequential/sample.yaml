run_dir: run
tpu: {mixed_precision: false, simulate: true, num_cores: 1, xla_optimization_level: none, memory_optimization: speed}
task: sequential
model: {pretrained: ../v1_sequential/run, item_vector_dim: 2, new_event_weight: 1}
data: {train: events.csv, item_vectors: vectors.jsonl, held_out_events: 1}
optimizer: {name: adamw, learning_rate: 0.05, weight_decay: 0.1, schedule: constant, warmup_steps: 0}
train: {steps: 2, global_batch_size: 8, log_every: 1}
