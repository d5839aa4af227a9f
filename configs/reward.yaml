# Trains a reward model that prefers kind reviews. The pairs are a model's samples,
# model-labelled by the SST-2 classifier.
# For a 7B model, start from lr 1.0e-5 and batch_size 128.
task: reward

model:
  policy: distilbert/distilgpt2
  lr: 1.0e-4
  lr_schedule: cosine
  lr_warmup_iterations: 2
  final_lr_factor: 0.1
  centring_coef: 0.01

data:
  train_files: configs/prompts/review_pairs_train.jsonl
  val_files: configs/prompts/review_pairs_val.jsonl
  batch_size: 16
