# Over arithmetic.yaml: even the shortest right answer costs more than it earns.
data:
  rewards+:
    - class_path: LengthPenalty
      init_args:
        per_token: 1.1
