"""What a callback did, and why."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

EVENTS_FILE = "events.jsonl"

# `skip` drops one update, and `pause` the rest of an iteration's.
Action = Literal["warn", "adjust", "skip", "pause", "rollback", "stop"]


@dataclass(frozen=True)
class Event:
    step: int
    callback: str
    action: Action
    reason: str

    @property
    def sentence(self) -> str:
        return f"{self.callback}: {self.reason}."

    @property
    def restored_step(self) -> int | None:
        """The step whose weights it put back, if it did."""
        named = re.search(r"the weights of step (\d+)", self.reason)
        return int(named[1]) if named and self.action in ("rollback", "stop") else None

    @property
    def kl_target(self) -> float | None:
        """The kl/ref that a controller holds from here on, if it set one."""
        named = re.search(r"(?:hold kl/ref at|lower the target to) (\d[\d.]*(?:e[-+]\d+)?)", self.reason)
        return float(named[1].rstrip(".")) if named and self.action == "adjust" else None

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    def append_to(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(self.to_json() + "\n")
