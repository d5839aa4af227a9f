"""Splits CSV and TSV into a header and cells, for prompts and for logs alike."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path
from typing import IO, Any, NamedTuple

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.rows import MAX_ROW_SIZE, plain_name, too_large
from lit_rlhf.prompts.text import bounded_lines

_TITLE_LINES = 30  # that may stand above the header
_SEVERAL_LINES = re.compile(r"[^\t\n]*\n")
_NEEDED_QUOTES = re.compile(r'"(?=.*(?:,|"".))(?:[^"]|"")*"')  # as a spreadsheet writes a cell with a comma or a quote


class Line(NamedTuple):
    origin: str
    cells: list[str]  # without the spaces round them, which are layout
    typed: list[str]  # with them, but for those before a cell under a header such as `a, b`


@dataclass(frozen=True)
class Table:
    file: IO[str]
    path: Path
    header_line: int
    delimiter: str
    header: list[str]
    is_spaced: bool  # whether the header has a space after a delimiter

    @classmethod
    def find(cls, file: IO[str], path: Path, expected: Collection[str]) -> "Table | None":
        """The header is the line that holds `expected` names, or else the first. None for an empty file."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
        delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
        candidates = []
        for number, line in enumerate(islice(bounded_lines(file, path), _TITLE_LINES), 1):
            for delimiter in delimiters if line.strip(' \n"' + delimiters) else ():
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                while cells and not cells[-1].strip():
                    cells.pop()
                hits = sum(plain_name(cell) in expected for cell in cells)
                is_spaced = any(cell.startswith(" ") for cell in next(csv.reader([line.strip()], delimiter=delimiter)))
                candidates.append((hits, cls(file, path, number, delimiter, cells, is_spaced)))
        if known := [(hits, table) for hits, table in candidates if hits]:
            # A title, or a row of group names, may hold such a name too, but the header is close below it.
            candidates = [(hits, table) for hits, table in known if table.header_line <= known[0][1].header_line + 2]
        else:
            candidates = candidates[: len(delimiters)]
        return max(candidates, key=lambda each: (each[0], len(each[1].header)))[1] if candidates else None

    def require_distinct(self, names: Sequence[str]) -> None:
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise UsageError(f"{self.path}, line {self.header_line} has two columns named {repeated[0]!r}.")

    def lines(self, may_be_short: bool = False) -> Iterator[Line]:
        """The rows below the header that hold something."""
        names, width = list(map(plain_name, self.header)), len(self.header)
        for line in self._parse(self._quoting()):
            if (len(line.cells) < width and not may_be_short) or any(line.cells[width:]):
                count = f"{len(line.cells)} cells, but the header on line {self.header_line} has {width}"
                raise UsageError(
                    f"{line.origin} has {count}. "
                    f"A cell that holds {self.delimiter!r} or a line break needs double quotes round it."
                )
            # Unless it is the header again, where two files were joined.
            if (
                plain_name(line.cells[0][: len(names[0])]) != names[0]
                or list(map(plain_name, line.cells[:width])) != names
            ):
                yield line

    def _quoting(self) -> Any:
        """A spreadsheet quotes the cells of a TSV file that need it. Most programs do not: a quote is just text."""
        if self.delimiter != "\t" or next(self._from_line(self.header_line)).startswith('"'):
            return csv.QUOTE_MINIMAL
        try:
            # A cell that swallowed other rows has the rest of its own on its first line.
            quoted = (cell for line in self._parse(csv.QUOTE_MINIMAL) for cell in line.typed)
            has_long_cell = bool([cell for cell in quoted if _SEVERAL_LINES.match(cell)])
        except UsageError:
            return csv.QUOTE_NONE
        width = len(self.header)
        for line in self._parse(csv.QUOTE_NONE):
            is_ragged = len(line.cells) < width or any(line.cells[width:])
            if has_long_cell or is_ragged or any(map(_NEEDED_QUOTES.fullmatch, line.cells)):
                return csv.QUOTE_MINIMAL
        return csv.QUOTE_NONE

    def _from_line(self, number: int) -> Iterator[str]:
        self.file.seek(0)
        return islice(bounded_lines(self.file, self.path), number - 1, None)

    def _parse(self, quoting: Any) -> Iterator[Line]:
        name, number = str(self.path), self.header_line + 1
        # Strict, or a stray quote would swallow all rows after it.
        options = {"delimiter": self.delimiter, "quoting": quoting}
        lines, copies = tee(self._from_line(number))
        reader = csv.reader(lines, skipinitialspace=True, strict=True, **options)
        try:
            for typed in reader:
                following = self.header_line + reader.line_num + 1
                text = list(islice(copies, following - number))
                origin, number = f"{name}, line {number}", following
                if sum(map(len, typed)) > MAX_ROW_SIZE:
                    raise too_large(origin)
                # In a cell of several lines, such as code, spaces may mean something.
                cells = [cell if "\n" in cell else cell.strip() for cell in typed]
                if any(cells) and cells != ["```"]:
                    yield Line(origin, cells, typed if self.is_spaced else _indented(typed, text, options))
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{name}, line {number}") from error
            raise UsageError(
                f"{name}, line {number} has a quote that does not close its cell ({first_line(error)}). "
                "Inside a quoted cell, write a quote twice."
            ) from error


def _indented(cells: list[str], text: list[str], options: dict[str, Any]) -> list[str]:
    """With the spaces that they begin with in `text`. Those before an opening quote are layout all the same."""
    spaced = next(csv.reader(text, **options))
    if len(spaced) != len(cells):
        return cells
    return [full if full.lstrip(" ") == cell else cell for cell, full in zip(cells, spaced, strict=True)]
