"""Files that stay whole whenever their writer is killed, and reading those that may be damaged."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from lit_rlhf.errors import UsageError
from lit_rlhf.prompts.text import encoding_of_bom

_MIB = 2**20


def write_atomically(path: Path, *pieces: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that a killed `write_atomically` left."""
    for draft in folder.glob(".*.[0-9]*.partial"):
        draft.unlink(missing_ok=True)


def back_up(path: Path) -> Path:
    """Before a file is rewritten: metrics.csv stays as metrics.1.csv, or under the next free number."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    write_atomically(copy, path.read_bytes())
    return copy


def read_text(file: BinaryIO, name: object, max_mib: int, errors: str = "replace") -> str:
    """As UTF-8, unless a byte order mark says otherwise, as in the UTF-16 that PowerShell's `>` writes."""
    data = bytearray()
    while block := file.read(_MIB):
        data += block
        if len(data) > max_mib * _MIB:
            raise UsageError(f"{name} is too long: the limit for such a file is {max_mib} MiB.")
    return data.decode(encoding_of_bom(data) or "utf-8", errors)


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """A JSONL file's whole objects that have a step. None if it is missing, as when a resume has just dropped it."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(parse_record, file))


def parse_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and is_count(record.get("step")) else None


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**53  # which a float holds exactly
