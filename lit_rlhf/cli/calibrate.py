"""`lit-rlhf calibrate RUN`

It takes the run to be healthy, and prints `recommended.yaml` with limits on kl/step fitted to that run, and with
rollbacks on a KL, diversity or entropy far outside its range. A longer run may rightly drift further than its baseline
did.
"""

import argparse
from pathlib import Path

import yaml

from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.cli.init import starter_folder
from lit_rlhf.cli.log_options import LOG_HELP, add_log_options, one_log, print_log_summary
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.history.calibration import calibrate


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-rlhf calibrate", description="Print a preset fitted to a healthy run.")
    parser.add_argument("log", type=Path, metavar="RUN", help=LOG_HELP)
    add_log_options(parser)
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)
    with plain_warnings():
        log = one_log(options)
    if not log.is_usable:
        raise log.refusal()
    history = log.history

    recommended = read_configs([starter_folder() / "callbacks/recommended.yaml"])["trainer"]["callbacks"]
    callbacks, notes = calibrate(history, recommended)
    print_log_summary(log)
    for line in (
        f"recommended.yaml, fitted to a run of {history[-1][0]} iterations that is taken to be healthy.",
        *notes,
    ):
        print(f"# {line}")
    print(yaml.safe_dump({"trainer": {"callbacks+": callbacks}}, sort_keys=False), end="")
