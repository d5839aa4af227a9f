"""Picks the responses that are worth reading from a run's rollouts."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rlhf.history.files import read_records
from lit_rlhf.history.transcripts import ToolUse, Turn, count_calls, is_number, read_transcript

SHOWN = 4  # of each kind
SEARCHED_BYTES = 25_000_000  # a second or two of reading; a large run's rollouts take many gigabytes
SIZED_FILES = 200
WEIGHTS_KEY = "reward/weights"
_FIELDS = ("step", "prompt", "response", "truncated", "score", "transcript", "images", WEIGHTS_KEY)

Row = dict[str, Any]


@dataclass(frozen=True)
class Part:
    name: str
    value: float | None  # before its weight
    weight: float | None  # None where an older run did not record it


@dataclass(frozen=True)
class Response:
    step: int
    prompt: str
    text: str
    score: float | None
    truncated: bool
    parts: list[Part]  # none where the score is simply its one part
    turns: list[Turn]
    copies: int  # how many of the searched responses have this text
    images: tuple[str, ...] = ()  # the paths of the prompt's


@dataclass(frozen=True)
class Selection:
    first: list[Response]
    last: list[Response]  # to the same prompts as `first`, where there are such; none after a single iteration
    best: list[Response]  # no two with the same text
    worst: list[Response]  # none where all scores are equal
    failed: list[Response]  # the newest episode with each kind of error in a tool's call
    tools: dict[str, ToolUse]
    stride: int  # all but the first and the last come from one iteration of this many

    @property
    def rewards(self) -> list[str]:
        return [part.name for response in (*self.first, *self.last) for part in response.parts]


def select_responses(folder: Path) -> Selection | None:
    files, stride = _searched(folder / "rollouts")
    first: list[Row] = []
    last: list[Row] = []
    best: list[Row] = []
    worst: list[Row] = []
    failed: dict[str, Row] = {}
    tools: dict[str, ToolUse] = {}
    copies = Counter[int]()
    for file in files:
        rows = [row for row in read_records(file) if "response" in row]
        if not rows:
            continue
        first = first or [row for row in rows if row["step"] == rows[0]["step"]]
        last = [row for row in rows if row["step"] == rows[-1]["step"]]
        copies.update(hash(_text(row)) for row in rows)
        scored = [row for row in rows if is_number(row.get("score"))]
        # Of equal scores the newest wins, as it says most about the result.
        best = _distinct_top(best + scored, lambda row: (row["score"], row["step"]))
        worst = _distinct_top(worst + scored, lambda row: (-row["score"], row["step"]))
        for row in (row for row in rows if "transcript" in row):
            count_calls(turns := read_transcript(row["transcript"]), tools)
            failed |= {turn.error: row for turn in turns if turn.error}
    if not first:
        return None

    before, after = _paired(first, last if last[0]["step"] != first[0]["step"] else [])
    if best:  # among few scores or few texts, one response could be both
        top, bottom = best[0]["score"], worst[0]["score"]
        best = [row for row in best if row["score"] > bottom] or best
        worst = [row for row in worst if row["score"] < top and row not in best]
    troubled = list({id(row): row for row in failed.values()}.values())[:SHOWN]
    early, late, high, low, wrong = (
        [_response(row, copies[hash(_text(row))]) for row in rows] for rows in (before, after, best, worst, troubled)
    )
    return Selection(early, late, high, low, wrong, tools, stride)


def prompt_text(content: Any) -> str:
    """A text prompt as it is, and a chat one message to a line."""
    if isinstance(content, list) and all(isinstance(message, dict) for message in content):
        return "\n".join(f"{message.get('role')}: {prompt_text(message.get('content'))}" for message in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _searched(folder: Path) -> tuple[list[Path], int]:
    """Evenly spaced files and the last, and their spacing."""
    names = sorted((name for name in _listing(folder) if name.endswith(".jsonl")), key=lambda name: (len(name), name))
    sized = names[:: math.ceil(len(names) / SIZED_FILES) or 1]
    total = sum(_size(folder / name) for name in sized) * len(names) / max(len(sized), 1)
    stride = max(math.ceil(total / SEARCHED_BYTES), 1)
    return [folder / name for name in dict.fromkeys([*names[::stride], *names[-1:]])], stride


def _distinct_top(rows: Iterable[Row], rank: Callable[[Row], tuple[float, int]]) -> list[Row]:
    top: dict[str, Row] = {}
    for row in sorted(rows, key=rank, reverse=True):
        top.setdefault(_text(row), row)
        if len(top) == SHOWN:
            break
    return list(top.values())


def _paired(first: list[Row], last: list[Row]) -> tuple[list[Row], list[Row]]:
    """One response to each of a few prompts, those that both iterations had before the others."""
    before, after = ({(prompt_text(row.get("prompt")), _images(row)): row for row in rows} for rows in (first, last))
    common = [prompt for prompt in before if prompt in after]

    def leading(rows: dict[Any, Row]) -> list[Row]:
        return [rows[prompt] for prompt in dict.fromkeys([*common, *rows])][:SHOWN]

    return leading(before), leading(after)


def _response(row: Row, copies: int) -> Response:
    score = row["score"] if is_number(row.get("score")) else None
    prompt, truncated = prompt_text(row.get("prompt", "")), bool(row.get("truncated"))
    turns = read_transcript(row.get("transcript"))
    parts = _parts(row, score)
    return Response(row["step"], prompt, str(row["response"]), score, truncated, parts, turns, copies, _images(row))


def _images(row: Row) -> tuple[str, ...]:
    return tuple(map(str, paths)) if isinstance(paths := row.get("images"), list) else ()


def _parts(row: Row, score: float | None) -> list[Part]:
    values = {name: each for name, each in row.items() if name not in _FIELDS and (each is None or is_number(each))}
    if isinstance(weights := row.get(WEIGHTS_KEY), dict):
        return [Part(name, values.get(name), weight) for name, weight in weights.items() if is_number(weight)]
    return [] if list(values.values()) == [score] else [Part(name, value, None) for name, value in values.items()]


def _text(row: Row) -> str:
    return str(row["response"]).strip()


def _listing(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)  # noqa: PTH208  (a Path for each of 100,000 files takes a second)
    return []


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0
