"""An episode's turns as a run folder has them, and what the tools' calls add up to."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeGuard

# A call that reached no tool has whatever name the policy wrote.
_NO_TOOL = {"malformed": "(malformed calls)", "unknown": "(unknown tools)"}


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    tokens: int | None = None
    # Of a tool's call.
    name: str = ""
    arguments: str = ""
    seconds: float | None = None
    error: str = ""


@dataclass
class ToolUse:
    calls: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)


def read_transcript(entries: Any) -> list[Turn]:
    """Any key may be missing."""
    return [_turn(entry) for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def count_calls(turns: list[Turn], tools: dict[str, ToolUse]) -> None:
    for turn in turns:
        if turn.role == "tool":
            use = tools.setdefault(_NO_TOOL.get(turn.error) or turn.name or "(no name)", ToolUse())
            use.calls += 1
            use.errors.update([turn.error] if turn.error else [])
            use.seconds += [] if turn.seconds is None or turn.error in _NO_TOOL else [turn.seconds]


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _turn(entry: dict[str, Any]) -> Turn:
    role, text, name, arguments, error = (
        "" if entry.get(key) is None else str(entry[key]) for key in ("role", "text", "name", "arguments", "error")
    )
    tokens, seconds = (entry[key] if is_number(entry.get(key)) else None for key in ("tokens", "seconds"))
    return Turn(role, text, None if tokens is None else int(tokens), name, arguments, seconds, error)
