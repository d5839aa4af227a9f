# DPO teaches distilgpt2 to prefer kind reviews, on the pairs of reward.yaml.
# For a 7B model, start from lr 1.0e-6 or less, and batch_size 128.
task: dpo

model:
  policy: distilbert/distilgpt2
  lr: 1.0e-5
  lr_schedule: cosine
  lr_warmup_iterations: 2
  final_lr_factor: 0.1
  beta: 0.1

data:
  train_files: configs/prompts/review_pairs_train.jsonl
  val_files: configs/prompts/review_pairs_val.jsonl
  batch_size: 16
