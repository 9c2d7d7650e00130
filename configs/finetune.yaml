# Fine-tunes a published model on pairs such as {"input": "...", "target": "..."}:
#   tpuframe train finetune model.pretrained=google/flan-t5-small data.train=train.jsonl data.eval=eval.jsonl
tpu:
  batch_size_per_core: 16
model:
  preset: null  # model.pretrained brings the shape and the tokenizer.
data:
  objective: seq2seq
  input_length: 128
  target_length: 128
  inherit: [input_length, target_length]  # Unless model.pretrained was fine-tuned with others.
  pack: false  # So that the batch size counts examples. Their padding is still taken out.
optimizer:
  name: adamw
  learning_rate: 3e-4
  schedule: constant
  warmup_steps: 0
train:
  eval_every: 200
  checkpoint_every: 200
eval:
  samples: 3
