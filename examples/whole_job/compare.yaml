data:
  val_files: configs/prompts/reviews_val.jsonl
  max_new_tokens: 20
  val_samples_per_prompt: 2
  prompts_per_iteration: 80
  rewards:
    - class_path: FunctionReward
      init_args:
        function: examples/whole_job/judge.py:is_positive
        workers: 0
