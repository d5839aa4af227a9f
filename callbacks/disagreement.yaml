# For an EnsembleReward. Its members part ways where the policy has found something that one of them overrates.
trainer:
  callbacks+:
    - class_path: Rollback
      init_args:
        name: Disagreement
        when:
          # In the members' standard deviations at the start. Unrelated ones differ by about 0.6 of those.
          - {class_path: Above, init_args: {metric: reward/ensemble_disagreement, limit: 1.0, patience: 3, optional: true}}
