"""Searches a folder for logs. Several files may show one run, and then the one that reaches furthest is read."""

import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.logs.log import Log, ReadOptions, read_files
from lit_rlhf.logs.matching import is_same_run, scores
from lit_rlhf.logs.records import CONSOLE

MAX_DEPTH, MAX_FOLDERS, MAX_LOGS = 5, 5000, 200
CHECKPOINT = re.compile(r"(?:checkpoint-|global_step_?|step_)(\d{1,15})(?:_hf)?")
STATE_FILE = "trainer_state.json"

_TEXT = re.compile(r".*\.(csv|tsv|jsonl|log|out|txt)(\.gz)?", re.IGNORECASE)
_NO_LOG = re.compile(r"(step_)?\d+\.jsonl|(events|completions)\.jsonl|(merges|vocab|requirements)\.txt|debug.*\.log")
_NO_LOGS_INSIDE = re.compile(r"\..*|__pycache__|node_modules|site-packages|rollouts")
_DATED = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")  # transformers makes such a folder at each start
_SNIFFED = 2**16  # bytes of a table


def walk(folder: Path, depth: int = MAX_DEPTH) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with the names of its files, the shallow ones first. A checkpoint's own folders are passed over."""
    level, count = [folder], 0
    for _ in range(depth + 1):
        below = []
        for place in level:
            if (count := count + 1) > MAX_FOLDERS:
                return
            _, folders, files = next(os.walk(place), ("", [], []))
            yield place, sorted(files)
            if place == folder or not CHECKPOINT.fullmatch(place.name):
                inside = (place / name for name in sorted(folders) if not _NO_LOGS_INSIDE.fullmatch(name))
                below += [path for path in inside if path.name != "latest-run"]  # a link that Weights & Biases keeps
        level = below


def find_files(folder: Path) -> list[list[Path]]:
    """What may be logs, in groups of files that continue each other."""
    groups: dict[object, list[Path]] = {}
    states: dict[Path, list[Path]] = {}
    for place, names in walk(folder):
        for name in names:
            if name == STATE_FILE:
                states.setdefault(place.parent if CHECKPOINT.fullmatch(place.name) else place, []).append(place / name)
            elif "tfevents" in name:
                groups.setdefault(place.parent if _DATED.fullmatch(place.name) else place, []).append(place / name)
            elif name.endswith(".wandb"):
                groups.setdefault(name, []).append(place / name)
            elif _TEXT.fullmatch(name) and not _NO_LOG.fullmatch(name):
                groups[place / name] = [place / name]
    # Each state file holds the whole history up to its checkpoint.
    newest = [[max(files, key=_state_order)] for files in states.values()]
    return [*newest, *(sorted(files, key=lambda file: (file.name, file)) for files in groups.values())]


def search(folder: Path, options: ReadOptions) -> list[Log]:
    """The distinct runs in it, with the one that was written last at the end. It may be empty."""
    groups, logs, failures = find_files(folder), list[Log](), list[UsageError]()
    if len(groups) > MAX_LOGS:
        raise UsageError(f"{folder} holds more than {MAX_LOGS} files that may be logs. Name one, or a folder inside.")
    for files in groups:
        try:
            with warnings.catch_warnings(action="ignore"):  # most are about files that are no logs
                found = read_files(files, options) if _may_be_log(files[0], options) else []
        except UsageError as error:
            failures.append(error)
            continue
        logs += [log for log in found if log.source.has_steps or log.source.format == CONSOLE]
    usable = [log for log in logs if log.is_usable]
    if not usable and (logs or failures):
        raise logs[0].refusal() if logs else failures[0]
    distinct: list[Log] = []
    for log in sorted(usable, key=_rank, reverse=True):
        if not any(other.path != log.path and is_same_run(log, other) for other in distinct):
            distinct.append(log)
    return sorted(distinct, key=lambda log: (modified(log.path), usable.index(log)))


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _state_order(file: Path) -> tuple[int, float]:
    number = CHECKPOINT.fullmatch(file.parent.name)
    return int(modified(file) // 60), int(number[1]) if number else math.inf  # copying changes the times a little


def _rank(log: Log) -> tuple[int, bool, bool]:
    return len(scores(log)), log.source.has_steps, log.source.format != CONSOLE


def _may_be_log(file: Path, options: ReadOptions) -> bool:
    """A data set is not read to its end to find that out."""
    if file.suffix.lower() not in (".csv", ".tsv", ".jsonl"):
        return True
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(_SNIFFED).replace(b"\0", b"").decode(errors="replace").lower()
        is_data = re.search(r'"(prompt|messages|question|input|response|completion)"\s*:', start.partition("\n")[0])
        return not is_data and any(name.lower() in start for name in ("step", "iter", "update", *options.renames))
    return False
