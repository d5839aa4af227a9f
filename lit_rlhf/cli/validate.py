"""`lit-rlhf validate --config FILE.yaml [--ckpt_path PATH]`

It prints the validation metrics as JSON. `--ckpt_path` may be `last` or `best`, and `--model.policy RUN/policy` scores
a result.
"""

import json
import math

from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.terminal import plain_terminal


def run(arguments: list[str]) -> None:
    with plain_terminal():
        cli = ConfiguredRun("validate", arguments)
        trainer, ckpt_path = cli.trainer, cli.config.ckpt_path
        trainer.loggers = []  # the config's are for its training run, and would open a second one
        cli.datamodule.prepare(cli.model, "validate")
        (metrics,) = trainer.validate(cli.model, datamodule=cli.datamodule, ckpt_path=ckpt_path, verbose=False)
    if trainer.is_global_zero:
        scores = {name: value for name, value in metrics.items() if name.startswith("val/")}
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.items()}))
