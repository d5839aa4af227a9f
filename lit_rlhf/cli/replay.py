"""`lit-rlhf replay METRICS --config PRESET.yaml`"""

import argparse
from pathlib import Path

from lightning.pytorch import Callback

from lit_rlhf.callbacks import StabilityCallback
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.classes import check_classes
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.cli.parsing import Parser, instantiate, without_replaced_callbacks
from lit_rlhf.cli.paths import search_for_imports
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.history.reading import read_history


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "lit-rlhf replay", description="Print a preset's events on a finished run, up to the first stop or rollback."
    )
    parser.add_argument("metrics", type=Path, help="a CSV file, a run folder, or verl's console log")
    parser.add_argument("-c", "--config", type=Path, action="append", required=True, help="a preset; they add up")
    parser.add_argument("--max_steps", type=int, help="the run's planned iterations; by default, its last step")
    parser.add_argument("--file_encoding", help="that of a log which is not UTF-8, such as cp1252")
    options = parse_arguments(parser, arguments)
    require_positive(max_steps=options.max_steps)

    with plain_terminal():
        history = read_history(options.metrics, encoding=options.file_encoding)
        for event in replay(read_callbacks(options.config), history, options.max_steps or max(history[-1][0], 1)):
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
