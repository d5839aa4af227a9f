"""`lit-rlhf calibrate RUN`"""

import argparse
from pathlib import Path

import yaml

from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.cli.init import starter_folder
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.history.calibration import calibrate
from lit_rlhf.history.reading import read_history


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-rlhf calibrate", description="Print a preset fitted to a healthy run.")
    parser.add_argument("run", type=Path, help="a run folder, a CSV file, or verl's console log")
    parser.add_argument("--file_encoding", help="that of a log which is not UTF-8, such as cp1252")
    options = parse_arguments(parser, arguments)
    with plain_warnings():
        history = read_history(options.run, encoding=options.file_encoding)

    recommended = read_configs([starter_folder() / "callbacks/recommended.yaml"])["trainer"]["callbacks"]
    callbacks, notes = calibrate(history, recommended)
    for line in (
        f"recommended.yaml, fitted to a run of {history[-1][0]} iterations that is taken to be healthy.",
        *notes,
    ):
        print(f"# {line}")
    print(yaml.safe_dump({"trainer": {"callbacks+": callbacks}}, sort_keys=False), end="")
