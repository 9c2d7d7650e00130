# Trains a student on a teacher's distribution over each target token. This one keeps two of the
# teacher's decoder layers; model.preset starts a new student instead.
#   tpuframe train distill distill.teacher=runs/mine model.pretrained=runs/mine \
#       model.num_decoder_layers=2 data.train=train.jsonl data.eval=eval.jsonl
extends: finetune.yaml
distill:
  teacher: ""  # Must be set.
  temperature: 1
  weight: 1
  on_policy: 0
