# The model options that are null below came to:
#   advantage: gae
#   policy_loss: ppo
#   loss_aggregation: token-mean
#   clip_low: 0.2
#   clip_high: 0.2
#   kl_in: reward
#   kl_coef: 0.05
#   mini_batches: 4
#   gamma: 1.0
#   lam: 0.95
#   whiten_advantages: True
#   critic: None
#   critic_lr: 1e-05
#   critic_warmup_iterations: 0
#   value_clip: 0.2
#   kl_estimator: k1
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lit_rlhf.callbacks.GradientGuard
    init_args:
      spike_factor: 10.0
      spike_floor: 1.0
      limit: null
      on_spike: clip
      clip_to: null
      keep_clipping: false
      name: null
      warn_only: false
  - class_path: lit_rlhf.callbacks.StepBrake
    init_args:
      when:
      - kl/step > 0.1
      - class_path: lit_rlhf.conditions.Spike
        init_args:
          metric: reward/std
          factor: 10.0
          floor: 1.0
          lookback: 100
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      end_run: false
      name: null
      warn_only: false
  - class_path: lit_rlhf.callbacks.LRBackoff
    init_args:
      when:
      - kl/step > 0.1
      - class_path: lit_rlhf.conditions.Above
        init_args:
          metric: kl/step
          limit: 0.02
          smooth: 1
          start: 0.0
          end: 1.0
          patience: 3
          cooldown: 0
          optional: false
      factor: 0.5
      floor: 0.01
      recover_after: 5
      aim: 0.02
      recover_below: 0.00025
      policy_only: true
      name: null
      warn_only: false
  - class_path: lit_rlhf.callbacks.Leash
    init_args:
      when:
      - class_path: lit_rlhf.conditions.Collapse
        init_args:
          metric: reward/score
          drift: 0.1
          diversity_loss: 0.08
          length_factor: 1.3
          surprise: 0.3
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      shorten_when:
      - class_path: lit_rlhf.conditions.Collapse
        init_args:
          metric: reward/score
          drift: 0.15
          diversity_loss: 0.15
          length_factor: 2.0
          surprise: 0.5
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      drift: 0.11
      shorten: 0.85
      ease: 1.1
      kl_floor: 0.02
      attribute: kl_coef
      name: null
      warn_only: false
  - class_path: lit_rlhf.callbacks.Rollback
    init_args:
      when:
      - class_path: lit_rlhf.conditions.RewardHacking
        init_args:
          metric: reward/score
          drift: 0.5
          diversity_loss: 0.1
          length_factor: 2.0
          surprise: 1.0
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      - class_path: lit_rlhf.conditions.Collapse
        init_args:
          metric: reward/score
          drift: 0.5
          diversity_loss: 0.1
          length_factor: 2.0
          surprise: 1.0
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      - class_path: lit_rlhf.conditions.Drop
        init_args:
          metric: reward/score
          tolerance: 0.25
          sigmas: 3.0
          smooth: 5
          mode: max
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: false
      - class_path: lit_rlhf.conditions.Drop
        init_args:
          metric: val/score
          tolerance: 0.15
          sigmas: 3.0
          smooth: 1
          mode: max
          start: 0.0
          end: 1.0
          patience: 1
          cooldown: 0
          optional: true
      - kl/step > 0.5
      - class_path: lit_rlhf.conditions.NonFinite
        init_args:
          metric: actor/grad_norm
          start: 0.0
          end: 1.0
          patience: 3
          cooldown: 0
          optional: false
      - class_path: lit_rlhf.conditions.NonFinite
        init_args:
          metric: critic/grad_norm
          start: 0.0
          end: 1.0
          patience: 3
          cooldown: 0
          optional: true
      retries: 3
      lr_factor: 0.7
      kl_factor: 1.0
      kl_floor: 0.0
      calm: 5
      every_steps: null
      every_epochs: null
      weights_only: false
      storage: auto
      policy_only: true
      attribute: kl_coef
      name: null
      warn_only: false
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 3
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 20
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: run
  enable_autolog_hparams: false
  model_registry: null
model:
  policy: model
  algorithm: ppo
  actor_lr: 0.2
  critic_lr: null
  kl_coef: null
  kl_in: null
  kl_estimator: null
  kl_anchor: reference
  use_reference: true
  update_epochs: 1
  mini_batches: null
  mini_batch_responses: null
  micro_batch_tokens: 1024
  logit_chunk_tokens: 128
  gradient_checkpointing: false
  compile: false
  lora_rank: null
  lora_alpha: null
  lora_targets: null
  advantage: null
  gamma: null
  lam: null
  whiten_advantages: null
  policy_loss: null
  loss_aggregation: null
  clip_low: null
  clip_high: null
  critic: null
  critic_warmup_iterations: null
  value_clip: null
  lr_schedule: constant
  lr_warmup_iterations: 0
  final_lr_factor: 0.0
  adam_betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  importance_cap: 2.0
  max_engine_kl: null
  trust_remote_code: false
data:
  train_files:
  - prompts.jsonl
  val_files: null
  rewards:
  - tests.tiny.variety
  prompts_per_iteration: 4
  samples_per_prompt: null
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop_strings: []
  engine: null
  rollout_function: null
  prompt_column: null
  ground_truth_column: null
  file_encoding: null
  chat: false
  system_prompt: null
  chat_template_args: null
  max_prompt_tokens: null
  overlong_prompts: drop
  shuffle: true
  mask_truncated: false
  clip_scores: null
  normalize_scores: false
  resample_flat_groups: 0
  resample_by: null
  val_samples_per_prompt: 1
  val_temperature: null
  val_top_p: 1.0
  val_top_k: null
  val_max_new_tokens: null
  val_rewards: []
  val_pass_score: 1.0
ckpt_path: null
checkpoint_every: 50
keep_checkpoints: 2
save_rollouts: true
