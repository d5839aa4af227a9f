"""Opens a text file in the encoding that it was saved in, with every kind of line end read as one."""

import codecs
import gzip
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.rows import MAX_ROW_SIZE, Row, too_large

_BLOCK, _SAMPLE = 2**20, 2**12
_BOMS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # first, as it begins like the next
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN = "cp1252"
_WINDOWS = [*(f"cp{page}" for page in (*range(1250, 1257), 932, 949, 950)), "gb18030"]


def open_text(path: Path, encoding: str | None, errors: str = "strict") -> IO[str]:
    try:
        name = codecs.lookup(encoding or _find_encoding(path, errors)).name
        return TextIOWrapper(_open(path), "utf-8-sig" if name == "utf-8" else name, errors)
    except LookupError as error:
        raise UsageError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252 or gb18030.") from error


def encoding_of_bom(start: bytes | bytearray) -> str | None:
    """The encoding that a byte order mark names, if the text begins with one."""
    return next((name for bom, name in _BOMS.items() if start.startswith(bom)), None)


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


def _find_encoding(path: Path, errors: str) -> str:
    with _open(path) as file:
        start = file.read(_SAMPLE)
        if marked := encoding_of_bom(start):
            return marked
        if start[:2].count(0) == 1:  # UTF-16 with no mark, which would pass for UTF-8
            return _guess_encoding(start, f"{path}, line 1", ["utf_16_le", "utf_16_be"])
        file.seek(0)
        lines = 1
        while block := file.read(_BLOCK) + file.readline(MAX_ROW_SIZE):
            try:
                block.decode()
            except UnicodeDecodeError as error:
                origin = f"{path}, line {lines + block.count(10, 0, error.start)}"
                if not block[: error.start].rpartition(b"\n")[0].isascii() and errors == "strict":
                    raise UsageError(f"{origin} is not UTF-8 text, though the lines before it are.") from error
                telling = b"\n".join(line for line in block.splitlines() if not line.isascii())
                return _guess_encoding(telling, origin, _WINDOWS)
            lines += block.count(b"\n")
    return "utf-8"


def _guess_encoding(sample: bytes, origin: str, candidates: list[str]) -> str:
    """Nothing in a file says which code page it is in, so the guess is never silent."""
    from charset_normalizer import from_bytes

    # A few accents fit several code pages equally well, and the library then goes by the alphabet.
    guesses = from_bytes(sample, cp_isolation=candidates)
    guess = min(guesses, key=lambda each: (each.chaos, _WESTERN not in each.could_be_from_charset), default=None)
    if guess is None:
        raise UsageError(f"{origin} is not UTF-8 text. Save it as UTF-8, or name its encoding with file_encoding.")
    encoding = _WESTERN if _WESTERN in guess.could_be_from_charset else guess.encoding
    example = max(str(guess).split(), key=lambda word: not word.isascii(), default="")
    warn(f"{origin} is not UTF-8, so the file is read as {encoding}. If {example[:30]!r} is wrong, set file_encoding.")
    return encoding
