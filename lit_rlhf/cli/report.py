"""`lit-rlhf report RUN [RUN...] [--output FILE]`

It works on a run that is still going or was killed. It prints the page's path, and each diagnosis on standard error.
"""

import argparse
from pathlib import Path

from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.log_options import (
    LOG_HELP,
    add_log_options,
    no_such_run,
    print_log_summary,
    read_options,
    require_renamed,
    say,
)
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.history.run import Run, read_runs
from lit_rlhf.logs.log import ReadOptions
from lit_rlhf.report.page import REPORT_FILE, write_report
from lit_rlhf.report.words import visible

MOST_RUNS = 8  # of those in one file or folder


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf report", description="Write one HTML page, with a diagnosis, on a run or on several overlaid."
    )
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help=LOG_HELP)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"by default, {REPORT_FILE} in the first run")
    add_log_options(parser)
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)

    with plain_warnings():
        distinct = {path.resolve(): path for path in options.runs}.values()
        reading = read_options(options)
        found = [run for path in distinct for run in _runs_in(path, reading, options.run_name)]
    runs = list({run.path.resolve(): run for run in found}.values())
    require_renamed(logs := [run.log for run in runs if run.log], reading)
    if unusable := [log for log in logs if not log.is_usable]:
        raise unusable[0].refusal()
    output = _output(options.output, options.runs[0])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        diagnoses = write_report(runs, output)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another file with --output.") from error
    for each, diagnosis in zip(runs, diagnoses, strict=True):
        verdict = diagnosis.verdict
        if each.log:
            print_log_summary(each.log)
        say(f"{each.path}: {verdict.title}. {verdict.summary}")
        for line in [*verdict.evidence, *verdict.advice] if each.log and verdict.tone == "bad" else ():
            say(f"  {line}")
    print(visible(output))


def _runs_in(path: Path, reading: ReadOptions, name: str | None) -> list[Run]:
    runs = read_runs(path, reading)
    named = [run for run in runs if run.is_called(name)]
    if not named:
        raise no_such_run(name, [str(run.path) for run in runs])
    if len(named) > MOST_RUNS:
        warn(f"{path} holds {len(named):,} runs, of which the last {MOST_RUNS} are shown. --run chooses another.")
    # A start that failed before its first step has nothing to show.
    return [run for run in named if run.log is None or run.log.is_usable][-MOST_RUNS:] or named


def _output(named: Path | None, first_run: Path) -> Path:
    if named is None:
        return first_run / REPORT_FILE if first_run.is_dir() else first_run.with_name(f"{first_run.stem}.html")
    return page_path(named, REPORT_FILE)


def page_path(named: Path, in_a_folder: str) -> Path:
    if named.is_dir():
        return named / in_a_folder
    if named.exists() and (not named.is_file() or (named.suffix not in (".html", ".htm") and named.stat().st_size)):
        raise UsageError(f"--output would overwrite {named}, which is no HTML file. Choose another name.")
    return named
