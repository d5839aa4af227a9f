# The "conservative" recipe in full: Qwen2.5-7B on GSM8K with 8 GPUs. It has never been run on a GPU.
# Put GSM8K's train.jsonl and test.jsonl in data/gsm8k. callbacks/conservative.yaml explains the callbacks.
seed_everything: 0
checkpoint_every: 29  # an epoch

model:
  policy: Qwen/Qwen2.5-7B-Instruct
  algorithm: ppo
  actor_lr: 1.0e-6
  critic_lr: 1.0e-5
  kl_coef: 0.0005
  kl_in: reward
  kl_estimator: low_var_kl  # as published; in the reward only k1 has the right gradient
  clip_low: 0.18
  clip_high: 0.18
  gamma: 0.99
  lam: 0.95
  max_grad_norm: null  # GradientGuard switches clipping on

data:
  train_files: data/gsm8k/train.jsonl
  val_files: data/gsm8k/test.jsonl
  system_prompt: 'Solve the problem step by step. End with "####" and the number.'
  prompts_per_iteration: 256
  max_prompt_tokens: 512
  max_new_tokens: 512
  engine:
    class_path: VLLMEngine
  rewards:
    - class_path: GSM8KReward
    - class_path: LengthPenalty
      init_args:
        per_token: 0.0002  # 0.1 for the longest response
  val_rewards:
    - class_path: GSM8KReward

trainer:
  accelerator: cuda
  devices: 8
  precision: bf16-mixed
  strategy:
    class_path: ShardedStrategy
    init_args:
      # The recipe's cpu_offload is left out: the models fit without it, and Adam is slow on the host.
      tensor_parallel_size: 1  # 2 or 4 divide the heads
  max_epochs: 10
  val_check_interval: 29  # an epoch
  callbacks+:
    - class_path: AdaptiveKL
      init_args:
        rule: verl
        initial: 0.0005
        target: 0.015  # 0.01 on more than 32 nodes
        horizon: 10000
        warmup: 0.2
        lower_target_when:
          - {class_path: Spike, init_args: {metric: kl/ref, factor: 3, floor: 0.015, cooldown: 10}}
        target_step: 0.005
        min_target: 0.005
    - class_path: DualClip
      init_args:
        bound: 3.0
    - class_path: EntropyBonus
      init_args:
        coef: 0.01
    - class_path: StepBrake
      init_args:
        when: ["kl/step > 0.025"]
    - class_path: LRBackoff
      init_args:
        when: ["kl/step > 0.025"]
    - class_path: ScaleKL
      init_args:
        name: PenaltyTooLarge
        factor: 1.2
        when:
          - {class_path: Above, init_args: {metric: kl/share, limit: 0.2, cooldown: 10}}
    - class_path: ScaleKL
      init_args:
        name: LearningSlow
        factor: 1.2
        when:
          - {class_path: Plateau, init_args: {metric: reward/score, readings: 20, smooth: 5, start: 0.2, cooldown: 20}}
    - class_path: GradientGuard
      init_args:
        spike_factor: null
        limit: 10.0
        clip_to: 1.0
        keep_clipping: true
    - class_path: Rollback
      init_args:
        every_epochs: 5
        when:
          - "kl/ref > 0.05"
          - {class_path: Swing, init_args: {metric: val/score, share: 0.05, direction: down}}
