"""Finds the checkpoints that lie beside a log, and takes care not to name another run's."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.logs.folders import CHECKPOINT, STATE_FILE, walk
from lit_rlhf.logs.log import Log, ReadOptions, read_files
from lit_rlhf.logs.matching import is_same_run, place_in, scores
from lit_rlhf.logs.records import CONSOLE, COUNTED

# From the folder of a log to the one that the trainer was started in, or writes to.
_LOG_FOLDERS = ("runs", "logs", "log", "wandb", "tensorboard", "tensorboard_log")
_DEPTH = 4

Checkpoints = dict[int, Path]  # by step


def checkpoints_of(log: Log) -> Checkpoints:
    if not log.source.has_steps:
        return {}
    homes = _homes(log)
    if named := list(map(Path, log.source.checkpoints)):
        with suppress(OSError, ValueError):
            if present := {int(path.name.rpartition("_")[2]): path for path in named if path.is_dir()}:
                return present
        homes = {home: found for home, found in homes.items() if home.resolve().name == named[-1].parent.name}
    states = {home: _state(found) for home, found in homes.items()}
    unproven = [home for home in homes if states[home] is None]
    words = {*log.path.parent.resolve().parts, log.path.stem}
    for fitting in (
        [home for home, state in states.items() if state and is_same_run(log, state)],
        [home for home in unproven if home.resolve().name in words],
        unproven if len(homes) == 1 else [],
    ):
        if len(fitting) == 1:
            return homes[fitting[0]]
    return {}


def with_saved_steps(log: Log) -> Log:
    """Console output that gives no steps takes them from the state file of a checkpoint that agrees with it."""
    if log.source.has_steps or log.source.format != CONSOLE:
        return log
    for state in filter(None, map(_state, _homes(log).values())):
        if len(saved := list(scores(state))) < 2 or (place := place_in(log, state)) is None:
            continue
        interval = saved[-1] - saved[-2]
        later = range(saved[-1] + interval, saved[-1] + interval * (log.history[-1][0] + 1), interval)
        steps = [0, *saved, *later][place:]
        notes = [f"Its steps are those of {state.path}." if note == COUNTED else note for note in log.source.notes]
        source = replace(log.source, has_steps=True, notes=notes, planned=state.source.planned)
        restarts = [(steps[min(reached, len(steps) - 1)], steps[row]) for reached, row in log.restarts]
        return replace(log, history=[(steps[at], row) for at, row in log.history], source=source, restarts=restarts)
    return log


def _homes(log: Log) -> dict[Path, Checkpoints]:
    homes: dict[Path, Checkpoints] = {}
    for place, _ in walk(_surroundings(log.path), _DEPTH) if log.path.is_file() else ():
        if place.name.startswith(log.naming.trainer.checkpoint_prefix) and (number := CHECKPOINT.fullmatch(place.name)):
            homes.setdefault(place.parent, {})[int(number[1])] = place
    return homes


def _surroundings(file: Path) -> Path:
    folder = file.resolve().parent
    if CHECKPOINT.fullmatch(folder.name):
        folder = folder.parent
    else:
        folder = next((each.parent for each in (folder, *folder.parents)[:3] if each.name in _LOG_FOLDERS), folder)
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def _state(checkpoints: Checkpoints) -> Log | None:
    """The history in the last of them that holds one. The very last may be half written."""
    for step in sorted(checkpoints, reverse=True)[:2]:
        with suppress(UsageError):
            if saved := read_files([checkpoints[step] / STATE_FILE], ReadOptions()):
                return saved[-1]
    return None
