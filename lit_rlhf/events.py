"""What a callback did, and why."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

EVENTS_FILE = "events.jsonl"

# `skip` drops one update, and `pause` the rest of an iteration's.
Action = Literal["warn", "adjust", "skip", "pause", "rollback", "stop"]
# What an alarm was put down to. `unknown` is where no experiment could be run, and `chance` where one found nothing.
Cause = Literal[
    "policy",
    "penalty",
    "gamed grader",
    "prompts",
    "reward changed",
    "reward broken",
    "environment",
    "validation changed",
    "chance",
    "unknown",
]
# Whose metrics no longer compare with earlier ones.
Baseline = Literal["training", "validation", "all"]


@dataclass(frozen=True)
class Event:
    step: int
    callback: str
    action: Action
    reason: str
    cause: Cause | None = None
    new_baseline: Baseline | None = None
    restored_step: int | None = None  # whose weights it put back
    kl_target: float | None = None  # the kl/ref that a controller holds from here on

    @property
    def sentence(self) -> str:
        return f"{self.callback}: {self.reason}."

    @property
    def is_alarm(self) -> bool:
        """Whether the run cannot go on from its present weights."""
        return self.action in ("stop", "rollback")

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None}, ensure_ascii=False)

    def append_to(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(self.to_json() + "\n")
