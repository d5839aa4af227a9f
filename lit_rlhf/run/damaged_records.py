"""Lets a run go on over damaged records, and keeps them as they were."""

from pathlib import Path

from lit_rlhf.errors import warn
from lit_rlhf.history.files import back_up, parse_record, write_atomically


def whole_lines(path: Path) -> list[bytes]:
    """Without blank ones, and without the half of one that a killed run may have left."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [line for line in lines if line.strip()]


def note_damage(path: Path, unreadable_lines: int) -> None:
    """Call this before the file is rewritten without them."""
    if unreadable_lines:
        copy = back_up(path)
        warn(f"{path} goes on without its unreadable lines ({unreadable_lines}). {copy.name} is the file as it was.")


def drop_records_after(path: Path, step: int) -> None:
    records = [(line, parse_record(line)) for line in whole_lines(path)]
    note_damage(path, sum(record is None for _, record in records))
    write_atomically(path, *(line + b"\n" for line, record in records if record and record["step"] <= step))
