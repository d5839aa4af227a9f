"""Reads CSV and TSV as spreadsheets and people write them. A cell stays text, so that 007 is not 7."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.rows import MAX_ROW_SIZE, Row, plain_name, require_shallow, too_deep, too_large
from lit_rlhf.prompts.text import bounded_lines

_TITLE_LINES = 30  # that may stand above the header
# A table that was saved from verl's or TRL's layout has JSON, or Python's spelling of it, in these columns.
_MESSAGES, _OBJECT = re.compile(r"""\[\s*\{\s*["'](role|content)["']"""), re.compile(r"""\{\s*["'}]""")
_STRUCTURED = {"prompt": _MESSAGES, "messages": _MESSAGES, "reward_model": _OBJECT, "extra_info": _OBJECT}
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def read_csv(file: IO[str], path: Path, expected: Collection[str]) -> Iterator[Row]:
    """The header is the line that holds `expected` names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    if (header := _find_header(list(islice(bounded_lines(file, path), _TITLE_LINES)), path, expected)) is None:
        return
    names, width, first, origin = header.names, len(header.names), "", ""
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{path}, line {header.line} has two columns named {repeated[0]!r}.")
    structured = [name for name in names if name in _STRUCTURED]

    for origin, cells in _records(file, path, header, _quoting(file, path, header)):
        if len(cells) != width and (len(cells) < width or any(cells[width:])):
            raise UsageError(
                f"{origin} has {len(cells)} cells, but the header on line {header.line} has {width}. "
                f"A cell that holds {header.delimiter!r} or a line break needs double quotes round it."
            )
        if len(cells[0]) == len(names[0]) and list(map(plain_name, cells[:width])) == names:
            continue  # the header again, where two files were joined
        row: dict[str, Any] = dict(zip(names, cells, strict=False))
        row.pop("", None)  # such as the index that pandas writes
        for name in structured:
            if _STRUCTURED[name].match(row[name]):
                row[name] = _structure(row[name], f"{origin}, column {name!r}")
        first = cells[0]
        yield origin, row
    if width > 1 and _TOTALS.fullmatch(first):
        raise UsageError(f"{origin} looks like a row of totals, as it begins with {first!r}. Delete it.")


def _find_header(lines: list[str], path: Path, expected: Collection[str]) -> _Header | None:
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = [plain_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            while names and not names[-1]:
                names.pop()
            if line.strip(' \n"' + delimiters):
                candidates.append((sum(name in expected for name in names), _Header(number, delimiter, names)))
    if known := [(hits, header) for hits, header in candidates if hits]:
        # A title, or a row of group names, may hold such a name too, but the header is close below it.
        candidates = [(hits, header) for hits, header in known if header.line <= known[0][1].line + 2]
    else:
        candidates = candidates[: len(delimiters)]
    return max(candidates, key=lambda each: (each[0], len(each[1].names)))[1] if candidates else None


def _quoting(file: IO[str], path: Path, header: _Header) -> Any:
    """A spreadsheet quotes the cells of a TSV file. Most programs do not, and then a quote is just text."""
    try:
        if header.delimiter == "\t":
            for _ in _records(file, path, header, csv.QUOTE_MINIMAL):
                pass
    except UsageError:
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _records(file: IO[str], path: Path, header: _Header, quoting: Any) -> Iterator[tuple[str, list[str]]]:
    """The rows below the header that hold something, with the line that each begins on."""
    file.seek(0)
    lines = islice(bounded_lines(file, path), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    name, line = str(path), header.line + 1
    try:
        for raw in reader:
            origin, line = f"{name}, line {line}", header.line + reader.line_num + 1
            if sum(map(len, raw)) > MAX_ROW_SIZE:
                raise too_large(origin)
            # Spaces round a cell are layout. In one of several lines, such as code, they may mean something.
            cells = [cell if "\n" in cell else cell.strip() for cell in raw]
            if any(cells) and cells != ["```"]:
                yield origin, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name}, line {line}") from error
        raise UsageError(
            f"{name}, line {line} has a quote that does not close its cell ({first_line(error)}). "
            "Inside a quoted cell, write a quote twice."
        ) from error


def _structure(cell: str, origin: str) -> Any:
    try:
        try:
            value = json.loads(cell)
        except json.JSONDecodeError:
            value = ast.literal_eval(cell.replace("}\n {", "}, {"))  # NumPy prints an array without commas
            json.dumps(value, default=str)  # Python has keys that JSON lacks
    except (RecursionError, MemoryError) as error:
        raise too_deep(origin) from error
    except (ValueError, SyntaxError, TypeError) as error:
        raise UsageError(f"{origin} begins like JSON, but is not. Save the table as JSONL or parquet.") from error
    require_shallow(value, origin)
    return value
