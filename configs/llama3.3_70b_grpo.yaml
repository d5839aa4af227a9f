# A dense 70B model on 32 GPUs of 80 GiB: each of 4 nodes is a stage of a pipeline, sharded over its 8 GPUs.
# It fits on the simulated cluster, and has never been run on a GPU.
# Put GSM8K's train.jsonl and test.jsonl in data/gsm8k. The model's licence must be accepted on Hugging Face.
seed_everything: 0
checkpoint_every: 29  # an epoch

model:
  policy: meta-llama/Llama-3.3-70B-Instruct
  algorithm: grpo
  actor_lr: 1.0e-6
  mini_batches: 4
  gradient_checkpointing: true

data:
  train_files: data/gsm8k/train.jsonl
  val_files: data/gsm8k/test.jsonl
  system_prompt: 'Solve the problem step by step. End with "####" and the number.'
  prompts_per_iteration: 256
  samples_per_prompt: 8
  max_prompt_tokens: 512
  max_new_tokens: 1024
  engine:
    class_path: VLLMEngine
    init_args:
      tensor_parallel_size: 8  # an engine on each node
  rewards:
    - class_path: GSM8KReward

trainer:
  accelerator: cuda
  devices: 8
  num_nodes: 4
  precision: bf16-mixed
  strategy:
    class_path: ShardedStrategy
    init_args:
      pipeline_parallel_size: 4
  max_epochs: 3
  val_check_interval: 29  # an epoch
