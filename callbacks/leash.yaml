# At the first signs of a hack or a collapse, keeps the policy near the reference, or near its last healthy weights.
trainer:
  callbacks+:
    - class_path: Leash
      init_args:
        tasks: [rl]
        when:
          - {class_path: Collapse, init_args: {drift: 0.1, diversity_loss: 0.08, length_factor: 1.3, surprise: 0.3}}
        shorten_when:
          - {class_path: Collapse, init_args: {drift: 0.15, diversity_loss: 0.15, surprise: 0.5}}
        after_rollbacks: 2
