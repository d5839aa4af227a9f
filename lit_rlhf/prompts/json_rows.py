"""Reads JSON objects as a stream: one on each line, spread over lines, or in one array."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.rows import MAX_NESTING, MAX_ROW_SIZE, Row, require_shallow, too_deep, too_large

_BLOCK = 2**20
# What may stand between rows: commas, comments, a code fence, and the mark of a file that was appended.
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?://|```)[^\n]*)*")
_decode = json.JSONDecoder().raw_decode


def read_json(file: IO[str], path: Path) -> Iterator[Row]:
    """Line by line, which is fastest, for as long as each line is one object; the rest as a stream."""
    name = str(path)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_SIZE), ""), 1):
        if line == "\n":
            continue
        try:
            row, end = _decode(line)
        except (ValueError, RecursionError):
            row, end = None, 0
        if type(row) is dict and line[end:] == "\n":
            origin = f"{name}, line {number}"
            if "[" in line or line.rfind("{") > 0:  # most rows nest nothing, and this tells it quickest
                _limit_nesting(row, line, origin)
            yield origin, row
        else:
            yield from _read_stream(_Stream(file, path, line + file.readline(_BLOCK), number))


def _limit_nesting(row: dict[str, Any], text: str, origin: str) -> None:
    if text.count("{") + text.count("[") > MAX_NESTING:
        require_shallow(row, origin)


def _read_stream(stream: "_Stream") -> Iterator[Row]:
    path, last_line, count = stream.path, 0, 0
    in_array = stream.skip("[")
    while (char := stream.peek()) and not (in_array and char == "]"):
        count += 1
        origin = f"{path}, line {stream.line}" + (f", row {count}" if stream.line == last_line else "")
        last_line = stream.line
        row, text = stream.value(origin)
        if not isinstance(row, dict):
            raise UsageError(f'{origin} is not an object such as {{"prompt": "..."}}.')
        _limit_nesting(row, text, origin)
        yield origin, row
    if in_array and not stream.skip("]"):
        raise UsageError(f"{path} ends on line {stream.line} before its array does. Was it cut off?")
    if stream.peek():
        raise UsageError(f"{path}, line {stream.line} follows the end of the file's array. A row must be an object.")


class _Stream:
    """A window on a file, and the line that it has come to."""

    def __init__(self, file: IO[str], path: Path, text: str, line: int) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.line = text, 0, line
        self._dropped = 0  # characters of the window's first line that lie before it

    def peek(self) -> str:
        """Move to the next character that matters. Empty at the end of the file."""
        while True:
            self._move_to(_BETWEEN.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def skip(self, char: str) -> bool:
        found = self.peek() == char
        self.at += found
        return found

    def value(self, origin: str) -> tuple[Any, str]:
        """The next value, and its text."""
        while True:
            try:
                value, end = _decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if may_go_on and len(self.text) - self.at > MAX_ROW_SIZE:
                    raise too_large(origin) from error
                if not may_go_on or not self._read_more():
                    raise self._explain(error) from error
            except RecursionError as error:
                raise too_deep(origin) from error
            except ValueError as error:  # a number of thousands of digits
                raise UsageError(f"{origin} cannot be read: {first_line(error)}") from error
        if end - self.at > MAX_ROW_SIZE:
            raise too_large(origin)
        text = self.text[self.at : end]
        self._move_to(end)
        return value, text

    def _move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def _read_more(self) -> bool:
        """Double what is left, and finish the line, so that no comment is cut in two."""
        if not (more := self.file.read(max(_BLOCK, len(self.text) - self.at))):
            return False
        self._dropped = self._column(self.at) - 1
        self.text, self.at = self.text[self.at :] + more + self.file.readline(_BLOCK), 0
        return True

    def _column(self, place: int) -> int:
        start = self.text.rfind("\n", 0, place)
        return place - start + (self._dropped if start < 0 else 0)

    def _explain(self, error: json.JSONDecodeError) -> UsageError:
        line = self.line + self.text.count("\n", self.at, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        if self.text[error.pos : error.pos + 1] in ("}", "]") and self.text[: error.pos].rstrip().endswith(","):
            problem = "it has a comma after the last item"
        row = "" if line == self.line else f" Its row begins on line {self.line}."
        return UsageError(f"{self.path}, line {line}, column {self._column(error.pos)} is not JSON: {problem}.{row}")
