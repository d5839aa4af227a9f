"""Opens a text file in the encoding that it was saved in, with every kind of line end read as one."""

import codecs
import gzip
import re
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.rows import MAX_ROW_SIZE, Row, too_large

_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, as it begins like the next
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN = "cp1252"
_WINDOWS = [_WESTERN, "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "cp950"]


def open_text(path: Path, encoding: str | None) -> IO[str]:
    try:
        name = codecs.lookup(encoding or _find_encoding(path)).name
        return TextIOWrapper(_open(path), "utf-8-sig" if name == "utf-8" else name)
    except LookupError as error:
        raise UsageError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252 or gb18030.") from error


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{path}, line {number}")
        yield line


def read_lines(file: IO[str], path: Path) -> Iterator[Row]:
    """Plain text, with a prompt on each line."""
    for number, line in enumerate(bounded_lines(file, path), 1):
        if text := line.strip():
            yield f"{path}, line {number}", {"prompt": text}


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _find_encoding(path: Path) -> str:
    with _open(path) as file:
        start = file.read(4)
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if start[:2].count(0) == 1:  # no mark, but half of the first letter is zero
            return "utf-16-be" if start[0] == 0 else "utf-16-le"
        file.seek(0)
        decoder, lines, seen_utf8 = codecs.getincrementaldecoder("utf-8")(), 1, False
        while block := file.read(_BLOCK):
            try:
                seen_utf8 |= not decoder.decode(block).isascii()
            except UnicodeDecodeError as error:
                line = lines + error.object.count(b"\n", 0, error.start)
                return _guess_encoding(block + file.readline(_BLOCK), f"{path}, line {line}", seen_utf8)
            lines += block.count(b"\n")
    return "utf-8"


def _guess_encoding(sample: bytes, origin: str, seen_utf8: bool) -> str:
    """Nothing in a file says which code page it is in, so the guess is never silent."""
    from charset_normalizer import from_bytes

    text = sample.decode(errors="replace")
    is_damaged = seen_utf8 or sum(char > "\x7f" for char in text) >= 2 * text.count("\ufffd")
    telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    guesses = [] if is_damaged else list(from_bytes(telling, cp_isolation=_WINDOWS))
    if not guesses:
        raise UsageError(
            f"{origin} is not UTF-8 text. Save the file as UTF-8, or name its encoding with file_encoding."
        )
    # A few accents fit several code pages equally well, and most such files are Western.
    is_western = any(_WESTERN in each.could_be_from_charset and each.chaos <= guesses[0].chaos for each in guesses)
    encoding = _WESTERN if is_western else guesses[0].encoding
    example = next((word for word in re.split("[ \n]", telling.decode(encoding)) if not word.isascii()), "")
    warn(f"{origin} is not UTF-8, so the file is read as {encoding}. If {example[:30]!r} is wrong, set file_encoding.")
    return encoding
