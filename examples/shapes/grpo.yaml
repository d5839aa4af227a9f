# Teaches SmolVLM to count circles. Draw them first: python examples/shapes/shapes.py shapes
seed_everything: 0

model:
  policy: HuggingFaceTB/SmolVLM-256M-Instruct
  algorithm: grpo
  actor_lr: 1.0e-6
  lr_warmup_iterations: 3

data:
  train_files: shapes/train.jsonl
  val_files: shapes/val.jsonl
  rewards: examples/shapes/shapes.py:is_right
  prompts_per_iteration: 12
  max_new_tokens: 4
  engine: TorchEngine  # vLLM takes SmolVLM's tiles only at 512 pixels
  # One tile of 256 pixels, which is 16 tokens. By default a picture is 17 tiles of 512 pixels.
  processor_args:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

trainer:
  max_steps: 30
  val_check_interval: 10
