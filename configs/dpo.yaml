# Learns from preferences such as {"input": "...", "chosen": "...", "rejected": "..."}:
#   tpuframe train dpo model.pretrained=runs/mine data.train=train.jsonl data.eval=eval.jsonl
extends: finetune.yaml
data:
  objective: dpo
dpo:
  beta: 0.1
  sft_weight: 0
optimizer:
  learning_rate: 2e-4
  clip_norm: 1
