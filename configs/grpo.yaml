# Learns from the rewards of its own samples. The reward is a metric, or package.module:function:
#   tpuframe train grpo model.pretrained=runs/mine data.train=train.jsonl grpo.reward=chrf
extends: finetune.yaml
tpu:
  batch_size_per_core: 8  # Inputs, each with a group of outputs.
data:
  objective: grpo
grpo:
  reward: chrf
  group_size: 8
  kl_weight: 0.04
optimizer:
  learning_rate: 1e-4
  clip_norm: 1
