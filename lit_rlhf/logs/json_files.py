"""trainer_state.json, JSON lines such as verl's file logger and ms-swift write, and plain JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lit_rlhf.logs.records import HALF_WRITTEN, Source, as_step, from_rows, step_name

_START = re.compile(r"""\s*(?:\[\s*)?\{\s*["}]""")
_LOG_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_STATE = "trainer_state.json"


def read_json(text: str, chosen: Sequence[str]) -> Source | None:
    """None if the text is no JSON."""
    if not _START.match(text):
        return None
    if (whole := parse(text)) is not None:
        return _document(whole, chosen)
    lines = [line for line in text.split("\n") if line.strip()]
    if isinstance(parse(lines[0]), dict):
        return _lines(lines, chosen)
    opening = _LOG_HISTORY.search(text) or re.match(r"\s*\[", text)
    if opening is None:
        return None
    source = from_rows(_STATE if opening.start() else "JSON", list(_entries(text, opening.end())), chosen)
    source.notes.append("The file is half written, and is read as far as it goes.")
    return source


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _document(whole: Any, chosen: Sequence[str]) -> Source:
    if isinstance(whole, list):
        return from_rows("JSON", _objects(whole), chosen)
    if isinstance(whole.get("log_history"), list):
        source = from_rows(_STATE, _objects(whole["log_history"]), chosen)
        source.planned = as_step(whole.get("max_steps")) or None
        source.is_finished = source.planned is not None and whole.get("global_step") == source.planned
        return source
    columns = {name: values for name, values in whole.items() if isinstance(values, list)}
    if len(set(map(len, columns.values()))) != 1 or step_name(whole.keys() - columns, chosen):
        return from_rows("JSON", [whole], chosen)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return from_rows("JSON", rows, chosen)


def _lines(lines: list[str], chosen: Sequence[str]) -> Source | None:
    parsed = list(map(parse, lines))
    rows = _objects(parsed)
    if len(rows) < len(lines) / 2:  # a console's output that begins with some JSON
        return None
    source = from_rows("JSON lines", rows, chosen)
    if damaged := sum(not isinstance(row, dict) for row in parsed[:-1]):
        source.notes.append(f"Lines that are no JSON objects are left out: {damaged:,} of {len(lines):,}.")
    if not isinstance(parsed[-1], dict):
        source.notes.append(HALF_WRITTEN)
    return source


def _objects(values: list[Any]) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)]


def _entries(text: str, at: int) -> Iterator[dict[str, Any]]:
    """The whole objects of a list that breaks off."""
    decoder = json.JSONDecoder()
    with suppress(ValueError, RecursionError):
        while gap := _BETWEEN.match(text, at):
            entry, at = decoder.raw_decode(text, gap.end())
            yield from _objects([entry])
