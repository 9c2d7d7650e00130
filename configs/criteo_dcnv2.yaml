# DCNv2 on Criteo's click logs as they are published: a label, 13 counts and 26 hex ids a line.
#   tpuframe train criteo_dcnv2 data.train=train.txt data.holdout=0.05
task: recommender
model:
  embedding_dim: 16
  bottom_mlp: [256, 64]
  interaction: cross
  cross_layers: 3
  cross_rank: 128
  top_mlp: [512, 256]
  embedding_optimizer: adam
  embedding_learning_rate: 0.003
data:
  format: tsv
  delimiter: tab
  quoted: false
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13, C1, C2, C3, C4, C5, C6,
    C7, C8, C9, C10, C11, C12, C13, C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  allow_missing: true
  dense_fields: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  dense_transform: log
  sparse_fields:
    - {fields: C1, hashed: true, vocabulary_size: 100000}
    - {fields: C2, hashed: true, vocabulary_size: 100000}
    - {fields: C3, hashed: true, vocabulary_size: 100000}
    - {fields: C4, hashed: true, vocabulary_size: 100000}
    - {fields: C5, hashed: true, vocabulary_size: 100000}
    - {fields: C6, hashed: true, vocabulary_size: 100000}
    - {fields: C7, hashed: true, vocabulary_size: 100000}
    - {fields: C8, hashed: true, vocabulary_size: 100000}
    - {fields: C9, hashed: true, vocabulary_size: 100000}
    - {fields: C10, hashed: true, vocabulary_size: 100000}
    - {fields: C11, hashed: true, vocabulary_size: 100000}
    - {fields: C12, hashed: true, vocabulary_size: 100000}
    - {fields: C13, hashed: true, vocabulary_size: 100000}
    - {fields: C14, hashed: true, vocabulary_size: 100000}
    - {fields: C15, hashed: true, vocabulary_size: 100000}
    - {fields: C16, hashed: true, vocabulary_size: 100000}
    - {fields: C17, hashed: true, vocabulary_size: 100000}
    - {fields: C18, hashed: true, vocabulary_size: 100000}
    - {fields: C19, hashed: true, vocabulary_size: 100000}
    - {fields: C20, hashed: true, vocabulary_size: 100000}
    - {fields: C21, hashed: true, vocabulary_size: 100000}
    - {fields: C22, hashed: true, vocabulary_size: 100000}
    - {fields: C23, hashed: true, vocabulary_size: 100000}
    - {fields: C24, hashed: true, vocabulary_size: 100000}
    - {fields: C25, hashed: true, vocabulary_size: 100000}
    - {fields: C26, hashed: true, vocabulary_size: 100000}
optimizer:
  name: adamw
  learning_rate: 0.001
  schedule: cosine
  warmup_steps: 100
train:
  epochs: 1
  global_batch_size: 2048
  log_every: 100
  eval_every: 5000
  checkpoint_every: 5000
