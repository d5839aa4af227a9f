# Raises or cuts the learning rate until the step KL is near its target. autopilot.yaml adds the guards.
trainer:
  callbacks+:
    - class_path: AdaptiveLR
      init_args:
        target: 0.001
