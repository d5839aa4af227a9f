"""`lit-rlhf report RUN [RUN...] [--output FILE]`"""

import argparse
import sys
from pathlib import Path

from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.errors import UsageError
from lit_rlhf.history.run import read_run
from lit_rlhf.report.page import REPORT_FILE, write_report
from lit_rlhf.report.words import visible


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "lit-rlhf report", description="Write one HTML page, with a diagnosis, on a run or on several overlaid."
    )
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, a CSV file or verl's log")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"by default, {REPORT_FILE} in the first run")
    parser.add_argument("--file_encoding", help="that of a log which is not UTF-8, such as cp1252")
    options = parse_arguments(parser, arguments)

    with plain_warnings():
        distinct = {path.resolve(): path for path in options.runs}.values()
        runs = [read_run(path, options.file_encoding) for path in distinct]
    output = _output(options.output, runs[0].path)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        diagnoses = write_report(runs, output)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another file with --output.") from error
    for each, diagnosis in zip(runs, diagnoses, strict=True):
        print(visible(f"{each.path}: {diagnosis.verdict.title}. {diagnosis.verdict.summary}"), file=sys.stderr)
    print(visible(output))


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
