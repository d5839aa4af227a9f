# A mixture of experts on 16 GPUs of 80 GiB: each node's 8 GPUs split a layer's 128 experts, so tokens stay in the node.
# It fits on the simulated cluster, and has never been run on a GPU.
# Put GSM8K's train.jsonl and test.jsonl in data/gsm8k.
seed_everything: 0
checkpoint_every: 29  # an epoch

model:
  policy: Qwen/Qwen3-30B-A3B
  algorithm: grpo
  actor_lr: 1.0e-6
  mini_batches: 4
  gradient_checkpointing: true
  routing_replay: trainer  # `sampler` asks vLLM for its choice of experts, which also narrows kl/engine

data:
  train_files: data/gsm8k/train.jsonl
  val_files: data/gsm8k/test.jsonl
  system_prompt: 'Solve the problem step by step. End with "####" and the number.'
  prompts_per_iteration: 256
  samples_per_prompt: 8
  max_prompt_tokens: 512
  max_new_tokens: 4096  # it reasons before it answers
  engine:
    class_path: VLLMEngine
    init_args:
      tensor_parallel_size: 4  # the model has 4 key-value heads
  rewards:
    - class_path: GSM8KReward

trainer:
  accelerator: cuda
  devices: 8
  num_nodes: 2
  precision: bf16-mixed
  strategy:
    class_path: ShardedStrategy
    init_args:
      expert_parallel_size: 8
  max_epochs: 3
  val_check_interval: 29  # an epoch
