# run.sh gives the policy, the critic and the reward model.
model:
  algorithm: ppo
  actor_lr: 2.0e-5
  critic_lr: 2.0e-5
  kl_coef: 0.1
  lam: 1.0
  mini_batches: 2

data:
  train_files: configs/prompts/reviews_train.jsonl
  val_files: configs/prompts/reviews_val.jsonl
  prompts_per_iteration: 32
  max_new_tokens: 20
  val_temperature: 1.0

trainer:
  max_steps: 12
  val_check_interval: 6
