"""status.json: whether a run is still going, or how it ended."""

import json
import os
import socket
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self, get_args

import psutil

from lit_rlhf.history.files import is_count, write_atomically

STATUS_FILE = "status.json"

# No run writes `killed`: a reader concludes it.
State = Literal["running", "finished", "interrupted", "crashed", "killed"]


@dataclass(frozen=True)
class Status:
    state: State
    planned: int | None = None  # iterations
    error: str = ""
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    def write(self, folder: Path) -> None:
        write_atomically(folder / STATUS_FILE, json.dumps(asdict(self)).encode(), b"\n")

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            status = cls(**json.loads((folder / STATUS_FILE).read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        has_counts = is_count(status.pid) and (status.planned is None or is_count(status.planned))
        if not (has_counts and status.state in get_args(State) and isinstance(status.error, str)):
            return None
        is_gone = status.state == "running" and status.host == socket.gethostname() and not _is_alive(status.pid)
        return replace(status, state="killed") if is_gone else status


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, OverflowError) as error:
        return isinstance(error, psutil.AccessDenied)
