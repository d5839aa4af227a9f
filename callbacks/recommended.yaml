# The callbacks to start with, on any model and task. Until a limit is passed, they change nothing.
# docs/study.md shows what each of them earns.
trainer:
  callbacks+:
    - class_path: GradientGuard

    # The step KL is in nats a token, so one limit fits all models, and it needs no history or reference.
    - class_path: StepBrake
      init_args:
        when:
          - "kl/step > 0.1"
          - {class_path: Spike, init_args: {metric: reward/std, factor: 10, floor: 10, lookback: 100}}  # wild scores
    - class_path: LRBackoff
      init_args:
        when:
          - "kl/step > 0.1"
          - {class_path: Above, init_args: {metric: kl/step, limit: 0.02, patience: 3}}
        aim: 0.02
        recover_after: 5
        recover_below: 0.00025
        policy_only: true

    # The first signs of a hack or a collapse: too little to go back on, but enough to stop drifting.
    - class_path: Leash
      init_args:
        when:
          - {class_path: Collapse, init_args: {drift: 0.1, diversity_loss: 0.08, length_factor: 1.3, surprise: 0.3}}
        shorten_when:
          - {class_path: Collapse, init_args: {drift: 0.15, diversity_loss: 0.15, surprise: 0.5}}

    - class_path: Rollback
      init_args:
        when:
          - class_path: RewardHacking
          - class_path: Collapse
          - {class_path: Drop, init_args: {metric: reward/score, tolerance: 0.25, smooth: 5}}
          - {class_path: Drop, init_args: {metric: val/score, tolerance: 0.15, optional: true}}
          - "kl/step > 0.5"  # one iteration wrecked the policy
          - {class_path: NonFinite, init_args: {metric: actor/grad_norm, patience: 3}}
          - {class_path: NonFinite, init_args: {metric: critic/grad_norm, patience: 3, optional: true}}
        lr_factor: 0.7
        policy_only: true
        kl_factor: 1  # the leash sees to the penalty
        kl_floor: 0
