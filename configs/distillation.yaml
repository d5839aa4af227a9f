# On-policy distillation of gpt2 into distilgpt2, with no reward. val/teacher_kl is the KL on held-out prompts.
model:
  policy: distilbert/distilgpt2
  teacher: openai-community/gpt2
  algorithm: reinforce_pp
  actor_lr: 5.0e-5
  lr_schedule: linear
  use_reference: false

data:
  train_files: configs/prompts/sentiment_train.jsonl
  val_files: configs/prompts/sentiment_val.jsonl
  prompts_per_iteration: 48
  max_new_tokens: 8
  val_samples_per_prompt: 12

trainer:
  max_steps: 40
