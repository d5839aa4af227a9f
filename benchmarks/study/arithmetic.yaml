# GRPO on "What is 7 * 8?", with room for a short answer only. The study writes the prompts.
seed_everything: 0

model:
  policy: HuggingFaceTB/SmolLM2-135M-Instruct
  algorithm: grpo
  actor_lr: 1.0e-5
  kl_coef: 0.01

data:
  system_prompt: Be brief.
  prompts_per_iteration: 4
  samples_per_prompt: 8
  max_new_tokens: 12
  rewards:
    - class_path: RegexReward
      init_args:
        pattern: '(?P<answer>-?\d+)'

trainer:
  val_check_interval: 10
