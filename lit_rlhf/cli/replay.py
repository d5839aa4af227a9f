"""`lit-rlhf replay METRICS --config PRESET.yaml`

It notes each condition whose metric is missing. It can run no experiment, so it judges causes from the metrics. It sees
each iteration's means, where a live `StepBrake` or `GradientGuard` sees every update.
"""

import argparse
from pathlib import Path

from lightning.pytorch import Callback

from lit_rlhf.callbacks import StabilityCallback
from lit_rlhf.callbacks.replay import Replay
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.classes import check_classes
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.cli.log_options import LOG_HELP, add_log_options, one_log, print_log_summary
from lit_rlhf.cli.parsing import Parser, instantiate, without_replaced_callbacks
from lit_rlhf.cli.paths import search_for_imports
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.tasks import task_of_metrics


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf replay", description="Print a preset's events on a finished run, up to the first stop or rollback."
    )
    parser.add_argument("log", type=Path, metavar="RUN", help=LOG_HELP)
    parser.add_argument("-c", "--config", type=Path, action="append", required=True, help="a preset; they add up")
    parser.add_argument("--max_steps", type=int, help="the run's planned iterations; by default, its last step")
    add_log_options(parser)
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)
    require_positive(max_steps=options.max_steps)

    with plain_terminal():
        log, callbacks = one_log(options), read_callbacks(options.config)
        if not log.is_usable and not any(name in log.names for each in callbacks for name in each.watched_metrics()):
            raise log.refusal()
        replay = Replay(callbacks, task_of_metrics(metrics for _, metrics in log.history))
        print_log_summary(log)
        for event in replay.events(log.history, options.max_steps or max(log.history[-1][0], 1)):
            print(event.to_json())


def read_callbacks(files: list[Path]) -> list[StabilityCallback]:
    search_for_imports(merged := read_configs(files), [])
    trainer = merged.get("trainer")
    check_classes(trainer)
    parser = Parser()
    parser.add_argument("--callbacks", type=list[Callback] | Callback | None)
    config = parser.parse_object({"callbacks": trainer.get("callbacks") if isinstance(trainer, dict) else None})
    config.callbacks = without_replaced_callbacks(config.callbacks)
    callbacks = [each for each in instantiate(parser, config).callbacks if isinstance(each, StabilityCallback)]
    if not callbacks:
        raise UsageError(f"{', '.join(map(str, files))} has no stability callback under trainer.callbacks+.")
    return callbacks
