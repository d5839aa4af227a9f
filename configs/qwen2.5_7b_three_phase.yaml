# The "three-phase" recipe in full: Qwen2.5-7B on GSM8K with 8 GPUs. It has never been run on a GPU.
# Put GSM8K's train.jsonl and test.jsonl in data/gsm8k. callbacks/three_phase.yaml explains the callbacks.
seed_everything: 0
checkpoint_every: 29  # an epoch

model:
  policy: Qwen/Qwen2.5-7B-Instruct
  algorithm: ppo
  actor_lr: 1.0e-6
  critic_lr: 1.0e-5
  kl_coef: 0.05
  # The recipe's prose penalises the KL to the reference. For its formula: kl_anchor: previous, kl_in: loss.
  kl_anchor: reference
  clip_low: 0.2
  clip_high: 0.2
  value_clip: 0.2
  update_epochs: 4
  mini_batch_responses: 32
  gamma: 0.99
  lam: 0.95
  max_grad_norm: 0.5

data:
  train_files: data/gsm8k/train.jsonl
  val_files: data/gsm8k/test.jsonl
  system_prompt: 'Solve the problem step by step. End with "####" and the number.'
  prompts_per_iteration: 256
  max_prompt_tokens: 512
  max_new_tokens: 512
  temperature: 0.7
  top_p: 0.9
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
      sequence_parallel_size: 1  # raise it for long reasoning
  max_epochs: 10
  val_check_interval: 29  # an epoch
  callbacks+:
    - class_path: KLSchedule
      init_args:
        phases: [[0.0, 0.08], [0.2, 0.05], [0.8, 0.06]]
    - class_path: EarlyStop
      init_args:
        when:
          - {class_path: Above, init_args: {metric: kl/ref, limit: 0.03, end: 0.2}}
          - {class_path: Plateau, init_args: {metric: val/score, readings: 3, start: 0.8}}
    - class_path: Warn
      init_args:
        when:
          - {class_path: Below, init_args: {metric: kl/ref, limit: 0.01, cooldown: 20}}
          - {class_path: Above, init_args: {metric: kl/ref, limit: 0.02, start: 0.2, end: 0.8, cooldown: 20}}
          - class_path: Plateau
            init_args: {metric: reward/score, readings: 20, smooth: 5, start: 0.2, end: 0.8, cooldown: 20}
    - class_path: ScaleKL
      init_args:
        factor: 1.2
        when: &kl_is_low
          - {class_path: Below, init_args: {metric: kl/ref, limit: 0.005, start: 0.8, cooldown: 10}}
    - class_path: EntropyBonus
      init_args:
        coef: 0.01
        when: *kl_is_low
    - class_path: StepBrake
      init_args:
        when: &over_a_limit
          - {class_path: Above, init_args: {metric: kl/ref, limit: 0.03, cooldown: 10}}
          - {class_path: Above, init_args: {metric: actor/pg_loss, limit: 0.1, cooldown: 10}}
          - {class_path: Above, init_args: {metric: reward/std, limit: 1.0, cooldown: 10}}
    - class_path: LRBackoff
      init_args:
        when: *over_a_limit
        factor: 0.5
        floor: 0.1
        recover_after: null
    - class_path: Rollback
      init_args:
        every_epochs: 1
        when:
          - {class_path: Swing, init_args: {metric: val/score, share: 0.05, direction: down}}
