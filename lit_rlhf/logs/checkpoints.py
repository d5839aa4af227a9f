"""Finds the checkpoints that lie beside a log, and takes care not to name another run's."""

import os
from contextlib import suppress
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.logs.folders import CHECKPOINT, STATE_FILE, is_same_run, walk
from lit_rlhf.logs.log import Log, ReadOptions, read_files

# From the folder of a log to the one that the trainer was started in, or writes to.
_LOG_FOLDERS = ("runs", "logs", "log", "wandb", "tensorboard", "tensorboard_log")
_DEPTH = 4


def checkpoints_of(log: Log) -> dict[int, Path]:
    """By step."""
    if not log.source.has_steps or not log.path.is_file():
        return {}
    homes: dict[Path, dict[int, Path]] = {}
    for place, _ in walk(_surroundings(log.path), _DEPTH):
        if number := CHECKPOINT.fullmatch(place.name):
            homes.setdefault(place.parent, {})[int(number[1])] = place
    if named := {Path(folder).parent for folder in log.source.checkpoints}:
        listed = {int(path.rpartition("_")[2]): Path(path) for path in log.source.checkpoints if os.path.isabs(path)}  # noqa: PTH117
        if present := {step: path for step, path in listed.items() if os.path.isdir(path)}:  # noqa: PTH112
            return present
        homes = {home: found for home, found in homes.items() if home.resolve().name in {each.name for each in named}}
    proofs = {home: _is_its_own(log, found[max(found)]) for home, found in homes.items()}
    words = {*log.path.parent.resolve().parts, log.path.stem}
    for fitting in (
        [home for home in homes if proofs[home]],
        [home for home in homes if proofs[home] is None and home.resolve().name in words],
        [home for home in homes if proofs[home] is None and len(homes) == 1],
    ):
        if len(fitting) == 1:
            return homes[fitting[0]]
    return {}


def _surroundings(file: Path) -> Path:
    folder = file.resolve().parent
    if CHECKPOINT.fullmatch(folder.name):
        folder = folder.parent
    else:
        folder = next((each.parent for each in (folder, *folder.parents)[:3] if each.name in _LOG_FOLDERS), folder)
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def _is_its_own(log: Log, checkpoint: Path) -> bool | None:
    """None where the checkpoint holds no history to tell by."""
    with suppress(UsageError):
        if saved := read_files([checkpoint / STATE_FILE], ReadOptions()):
            return is_same_run(log, saved[-1])
    return None
