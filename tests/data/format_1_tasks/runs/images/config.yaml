# The model options that are null below came to:
#   advantage: grpo
#   policy_loss: ppo
#   loss_aggregation: token-mean
#   clip_low: 0.2
#   clip_high: 0.2
#   kl_in: loss
#   kl_coef: 0.01
#   mini_batches: 1
#   kl_estimator: k3+
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: []
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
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
  enable_progress_bar: null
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
  default_root_dir: runs/images
  enable_autolog_hparams: false
  model_registry: null
model:
  policy: models/images
  algorithm: grpo
  actor_lr: 0.001
  critic_lr: null
  kl_coef: null
  kl_in: null
  kl_estimator: null
  kl_anchor: reference
  use_reference: true
  update_epochs: 1
  mini_batches: null
  mini_batch_responses: null
  micro_batch_tokens: null
  logit_chunk_tokens: null
  gradient_checkpointing: false
  compile: false
  lora_rank: 2
  lora_alpha: null
  lora_targets: null
  advantage: null
  gamma: null
  lam: null
  whiten_advantages: null
  gdpo_weights: null
  policy_loss: null
  loss_aggregation: null
  clip_low: null
  clip_high: null
  sapo_taus: null
  critic: null
  critic_lam: null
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
  importance_level: token
  importance_bounds: null
  geometric_bounds: null
  max_response_kl: null
  off_policy_threshold: null
  max_engine_kl: null
  routing_replay: auto
  teacher: null
  teacher_coef: 1.0
  trust_remote_code: false
  train_vision_tower: false
data:
  train_files:
  - data/images.jsonl
  val_files: null
  rewards:
  - class_path: lit_rlhf.rewards.FunctionReward
    init_args:
      function: data/reward.py:variety
      name: null
      weight: 1.0
      kwargs: null
      timeout: null
      workers: 8
      is_shaping: false
      max_missing: 0.5
      patience: 10
  prompts_per_iteration: 2
  samples_per_prompt: 3
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: null
  keep_sampling_mask: true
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
  resample_flat_groups: null
  resample_by: null
  val_samples_per_prompt: 1
  val_temperature: null
  val_top_p: 1.0
  val_top_k: null
  val_max_new_tokens: null
  val_rewards: []
  val_pass_score: 1.0
  tools: null
  environment: null
  max_turns: null
  tool_timeout: 300.0
  tool_threads: null
  tool_call_format: null
  max_concurrent_episodes: null
  max_staleness: 0
  draw_by_difficulty: false
  image_column: null
  processor_args:
    do_image_splitting: false
task: rl
ckpt_path: null
checkpoint_every: 50
keep_checkpoints: 2
save_rollouts: true
lift_remedies: false
import_from: .
