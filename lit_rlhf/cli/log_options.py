"""The options of every command that reads a log, and what it says of the log."""

import argparse
import sys

from lit_rlhf.cli import printable
from lit_rlhf.conditions import metric_names
from lit_rlhf.errors import UsageError, suggest, warn
from lit_rlhf.history.reading import read_logs
from lit_rlhf.logs.log import Log, ReadOptions
from lit_rlhf.logs.summary import summarize_log

LOG_HELP = "a run folder; or a log of verl, TRL, OpenRLHF, ms-swift or your own loop, or a folder that holds one"
_OUR_NAMES = ["step", *(value for name, value in vars(metric_names).items() if name.isupper())]


def add_log_options(parser: argparse.ArgumentParser) -> None:
    renaming = "a metric's name in the log, and ours, as in acc=val/score or iter=step; may be repeated"
    parser.add_argument("--rename", action="append", default=[], metavar="THEIRS=OURS", help=renaming)
    parser.add_argument("--run", dest="run_name", metavar="NAME", help="which run to take, if the log holds several")
    parser.add_argument("--file_encoding", help="the encoding of a log that is not UTF-8, such as cp1252")


def read_options(options: argparse.Namespace, is_live: bool = False) -> ReadOptions:
    renames = {}
    for pair in options.rename:
        theirs, _, ours = (part.strip() for part in pair.rpartition("="))
        if not theirs or not ours:
            raise UsageError(f"--rename takes THEIRS=OURS, as in acc=val/score, and not {pair!r}.")
        if ours not in _OUR_NAMES and (hint := suggest(ours, _OUR_NAMES)):
            warn(f"No default rule reads {ours!r}, which --rename gives.{hint}")
        renames[theirs] = ours
    return ReadOptions(renames, options.file_encoding, is_live)


def require_renamed(logs: list[Log], options: ReadOptions) -> None:
    """Each --rename must fit one of the logs."""
    for theirs, ours in options.renames.items():
        complaints = [log.unknown_renames({theirs: ours}) for log in logs]
        if complaints and all(complaints):
            raise UsageError(complaints[-1][0])


def one_log(options: argparse.Namespace) -> Log:
    """Of several, the one that --run names, or else the newest."""
    logs = read_logs(options.log, reading := read_options(options))
    if not (named := [log for log in logs if log.is_called(options.run_name)]):
        raise no_such_run(options.run_name, [log.label for log in logs])
    require_renamed(named[-1:], reading)
    if len(named) > 1:
        labels = ", ".join(log.label for log in named)
        warn(f"{options.log} holds {len(named)} runs: {labels}. The last is taken; --run chooses another.")
    return named[-1]


def no_such_run(name: str | None, labels: list[str]) -> UsageError:
    return UsageError(f"--run names {name!r}, but the runs are: {', '.join(labels)}.")


def print_log_summary(log: Log) -> None:
    first, *rest = summarize_log(log)
    say(f"{log.label}: {first}")
    for sentence in rest:
        say(f"  {sentence}")


def say(line: str) -> None:
    print(printable(line.replace("`", "")), file=sys.stderr, flush=True)
