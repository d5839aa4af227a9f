# Teaches distilgpt2 to write a one-line review, and to stop. About a minute on 2 CPU cores.
# For a 7B model, start from lr 2.0e-5 and batch_size 128.
task: sft

model:
  policy: distilbert/distilgpt2
  lr: 1.0e-4
  lr_schedule: cosine
  lr_warmup_iterations: 2
  final_lr_factor: 0.1

data:
  train_files: configs/prompts/reviews_train.jsonl
  val_files: configs/prompts/reviews_val.jsonl
  batch_size: 16
