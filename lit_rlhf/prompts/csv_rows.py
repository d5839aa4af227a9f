"""Reads CSV and TSV as spreadsheets and people write them. A cell stays text, so that 007 is not 7.

- No cell becomes a number or a date, so `007` and `1/2` stay text, without the spaces round them.
- A title above the header is skipped, and so is a repeated header.
- The header `Ground Truth` becomes `ground_truth`, and a column without a name is left out.
- Spaces round a prompt are part of it, as in any other format. They are dropped where the header has them too, as in
  `answer, prompt`, and before an opening quote.
- A TSV cell that begins with a quote keeps it, unless the file is quoted as a spreadsheet does it.
- The columns `prompt`, `messages`, `reward_model` and `extra_info` may hold JSON, also as pandas writes it.
"""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lit_rlhf.errors import UsageError
from lit_rlhf.prompts.delimited import Table
from lit_rlhf.prompts.rows import PROMPT_COLUMNS, Row, plain_name, require_shallow, too_deep

# A table that was saved from verl's or TRL's layout has JSON, or Python's spelling of it, in these columns.
_MESSAGES, _OBJECT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']"""), re.compile(r"""\{\s*["'}]""")
_RESPONSES = ("completion", "chosen", "rejected")
_STRUCTURED = dict.fromkeys(("prompt", "messages", "conversations", "conversation", *_RESPONSES), _MESSAGES)
_STRUCTURED |= {
    "reward_model": _OBJECT,
    "extra_info": _OBJECT,
    "images": re.compile(r"""\[\s*(\]|["'].*\.\w+["']\s*\])"""),
}
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


def read_csv(file: IO[str], path: Path, expected: Collection[str], prompt_column: str | None) -> Iterator[Row]:
    """The header is the line that holds `expected` names."""
    if (table := Table.find(file, path, expected)) is None:
        return
    names, first, origin = list(map(plain_name, table.header)), "", ""
    table.require_distinct(names)
    structured = [name for name in names if name in _STRUCTURED]
    # The spaces round a prompt or a response change its tokens. They are layout only if the header is padded too.
    is_padded = any(cell != cell.strip() for cell in table.header)
    prompts = (plain_name(prompt_column),) if prompt_column else PROMPT_COLUMNS
    as_typed = [at for at, name in enumerate(names) if name in (*prompts, *_RESPONSES) and not is_padded]

    for origin, cells, typed in table.lines():
        row: dict[str, Any] = dict(zip(names, cells, strict=False))
        row.pop("", None)  # such as the index that pandas writes
        for at in as_typed:
            row[names[at]] = typed[at]
        for name in structured:
            if _STRUCTURED[name].match(cell := row[name].lstrip(" ")):
                row[name] = _structure(cell, f"{origin}, column {name!r}")
        first = cells[0]
        yield origin, row
    if len(names) > 1 and _TOTALS.fullmatch(first):
        raise UsageError(f"{origin} looks like a row of totals, as it begins with {first!r}. Delete it.")


def messages_in(text: str, origin: str) -> Any:
    """A list of messages that was stored as text. Any other text is given back, an answer in JSON too."""
    if _MESSAGES.match(text):
        with suppress(UsageError):
            value = _structure(text, origin)
            if all(
                isinstance(each, dict) and (each.keys() >= {"role", "content"} or each.keys() >= {"from", "value"})
                for each in value
            ):
                return value
    return text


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
