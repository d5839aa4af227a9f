# recommended.yaml, and a callback that finds the learning rate, up as well as down.
trainer:
  callbacks+:
    - class_path: GradientGuard

    # For SFT, reward models and DPO.
    - class_path: Rollback
      init_args:
        name: LossSpike
        tasks: [sft, reward, dpo]
        when:
          - class_path: LossSpike
        forgive_after: 100
    - class_path: EarlyStop
      init_args:
        name: Overfitting
        tasks: [sft, reward, dpo]
        when:
          - {class_path: Overfitting, init_args: {optional: true}}
        best: val/loss
        mode: min
        calm: 1
    - class_path: AddSFTLoss
      init_args:
        tasks: [dpo]

    # For RL. The step KL is in nats a token, so one limit fits all models, and it needs no history or reference.
    - class_path: StepBrake
      init_args:
        tasks: [rl]
        when:
          - "kl/step > 0.1"
          - {class_path: Spike, init_args: {metric: reward/std, factor: 10, floor: 10, lookback: 100}}  # wild scores
    - class_path: LRBackoff
      init_args:
        tasks: [rl]
        when:
          - "kl/step > 0.5"
          # Adam's first step moves every weight by the full rate, so it says little of later ones.
          - {class_path: Above, init_args: {metric: kl/step, limit: 0.1, after_step: 1}}
          - {class_path: Above, init_args: {metric: kl/step, limit: 0.02, patience: 3}}
        aim: 0.01
        recover_after: 5
        recover_below: 0.00025
        policy_only: true
    - class_path: SamplerGuard
      init_args:
        tasks: [rl]

    # The first signs of a hack or a collapse: too little to go back on, but enough to stop drifting.
    - class_path: Leash
      init_args:
        tasks: [rl]
        when:
          - {class_path: Collapse, init_args: {drift: 0.1, diversity_loss: 0.08, length_factor: 1.3, surprise: 0.3}}
        shorten_when:
          - {class_path: Collapse, init_args: {drift: 0.15, diversity_loss: 0.15, surprise: 0.5}}
        after_rollbacks: 2

    - class_path: Warn
      init_args:
        tasks: [rl]
        name: NoLearning
        when:
          - class_path: NoLearning

    - class_path: Rollback
      init_args:
        tasks: [rl]
        when:
          # Patient, so that the leash has its chance first, unless the policy is far gone.
          - {class_path: RewardHacking, init_args: {drift: 1.2}}
          - {class_path: RewardHacking, init_args: {patience: 3}}
          - {class_path: Collapse, init_args: {patience: 3}}
          # Early signs.
          - class_path: EntropyBlowup
          - class_path: LengthCollapse
          - class_path: LengthRunaway
          - class_path: GradientClimb
          - class_path: DeadGradient
          - class_path: SamplerDrift
          - class_path: NegativeKL
          # A fall: in the score without its penalties, a quick one, a slow one under noise, and one in validation.
          - {class_path: Drop, init_args: {metric: task/score, tolerance: 0.25, smooth: 5, optional: true}}
          - {class_path: Drop, init_args: {metric: reward/score, tolerance: 0.25, smooth: 5}}
          - {class_path: Drop, init_args: {metric: reward/score, tolerance: 0.2, smooth: 20}}
          - {class_path: Drop, init_args: {metric: val/score, tolerance: 0.15, optional: true}}
          - "kl/step > 0.5"  # one iteration wrecked the policy
          - {class_path: NonFinite, init_args: {metric: actor/grad_norm, patience: 3}}
          - {class_path: NonFinite, init_args: {metric: critic/grad_norm, patience: 3, optional: true}}
        lr_factor: 0.7
        repeat_lr_factor: 0.4
        policy_only: true
        kl_factor: 1  # the leash sees to the penalty
        kl_floor: 0
        mend_reward: true
        forgive_after: 100

    - class_path: AdaptiveLR
      init_args:
        tasks: [rl]
