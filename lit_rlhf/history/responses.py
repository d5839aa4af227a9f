"""Picks the responses that are worth reading from a run's rollouts."""

import heapq
import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rlhf.history.files import read_records

SHOWN = 4  # of each kind
SEARCHED_BYTES = 25_000_000  # under a second of reading; a large run's rollouts take many gigabytes
WEIGHTS_KEY = "reward/weights"
_FIELDS = ("step", "prompt", "response", "truncated", "score")

Row = dict[str, Any]


@dataclass(frozen=True)
class Response:
    step: int
    prompt: str
    text: str
    score: float | None
    truncated: bool
    parts: dict[str, float]


@dataclass(frozen=True)
class Selection:
    first: list[Response]
    last: list[Response]  # to the same prompts as `first`, where there are such
    best: list[Response]
    worst: list[Response]
    stride: int  # best and worst were looked for in one iteration of this many


def select_responses(folder: Path) -> Selection | None:
    files = sorted(folder.glob("rollouts/*.jsonl"), key=lambda file: (len(file.name), file.name))
    stride = max(math.ceil(sum(map(_size, files)) / SEARCHED_BYTES), 1)
    first: list[Row] = []
    last: list[Row] = []
    best: list[Row] = []
    worst: list[Row] = []
    for file in dict.fromkeys([*files[::stride], *files[-1:]]):
        rows = [row for row in read_records(file) if "response" in row]
        if not rows:
            continue
        first = first or [row for row in rows if row["step"] == rows[0]["step"]]
        last = [row for row in rows if row["step"] == rows[-1]["step"]]
        scored = [row for row in rows if _is_number(row.get("score"))]
        # Of equal scores the newest wins, as it says most about the result.
        best = heapq.nlargest(SHOWN, best + scored, key=lambda row: (row["score"], row["step"]))
        worst = heapq.nlargest(SHOWN, worst + scored, key=lambda row: (-row["score"], row["step"]))
    if not first:
        return None
    before, after = _paired(first, last)
    early, late, top, bottom = (list(_responses(rows)) for rows in (before, after, best, worst))
    return Selection(early, late, top, bottom, stride)


def prompt_text(content: Any) -> str:
    """A text prompt as it is, and a chat one message to a line."""
    if isinstance(content, list) and all(isinstance(message, dict) for message in content):
        return "\n".join(f"{message.get('role')}: {prompt_text(message.get('content'))}" for message in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _paired(first: list[Row], last: list[Row]) -> tuple[list[Row], list[Row]]:
    """One response to each of a few prompts, those that both iterations had before the others."""
    before, after = ({prompt_text(row.get("prompt")): row for row in rows} for rows in (first, last))
    common = [prompt for prompt in before if prompt in after]

    def leading(rows: dict[str, Row]) -> list[Row]:
        return [rows[prompt] for prompt in dict.fromkeys([*common, *rows])][:SHOWN]

    return leading(before), leading(after)


def _responses(rows: Iterable[Row]) -> Iterator[Response]:
    for row in rows:
        parts = {name: value for name, value in row.items() if name not in _FIELDS and _is_number(value)}
        score = row["score"] if _is_number(row.get("score")) else None
        prompt, truncated = prompt_text(row.get("prompt", "")), bool(row.get("truncated"))
        yield Response(row["step"], prompt, str(row["response"]), score, truncated, parts)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0
