# For a sampler that differs from the trainer: tightens the correction, and lowers data.max_staleness.
trainer:
  callbacks+:
    - class_path: SamplerGuard
      init_args:
        tighten_above: 0.005
        lower_above: 0.05
