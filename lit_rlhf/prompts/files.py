"""Reads the rows of a file or a dataset, each with the place that it came from.

`data.train_files` and `data.val_files` take one of these, or a list of them. A text file may be gzipped.

- `.jsonl`, `.ndjson` and `.json` hold objects, one after another or in one array.
- `.parquet` holds rows. A column of the type JSON is read as the values that it encodes.
- `.csv` and `.tsv` hold a header and rows, divided by commas, semicolons, tabs or bars.
- `.txt` holds a prompt on each line.
- A pattern such as `train-*.parquet` names the files that match, in order.
- `NAME[:CONFIG][:SPLIT]` is a Hugging Face dataset on the hub or in a folder, such as `openai/gsm8k:main:train[:500]`.
  It needs the package `datasets`. Without a split, training takes `train`, and validation the first of `validation`,
  `val`, `dev` and `test`.
- From Python, a source may be a `Dataset`, a `DatasetDict`, an `IterableDataset` that ends, a `DataFrame`, or a list of
  dicts.

A byte-order mark, any line ends, blank rows and a code fence are allowed, and an accent stored apart from its letter
becomes one character (NFC). A Windows code page, or UTF-16 with no mark, is guessed by charset-normalizer, with a
warning that shows a word. A short file can mislead it, and `data.file_encoding` settles it. A row of more than 64 MiB,
or nested more than 64 levels deep, is refused.
"""

import glob
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.csv_rows import read_csv
from lit_rlhf.prompts.json_rows import read_json
from lit_rlhf.prompts.rows import USUAL_COLUMNS, Row, plain_name
from lit_rlhf.prompts.tables import names_dataset, read_dataset, read_object, read_parquet
from lit_rlhf.prompts.text import open_text, read_lines

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
TRAINING_SPLITS, VALIDATION_SPLITS = ("train",), ("validation", "val", "dev", "test")
Files = Sequence[str | Path] | str | Path | None


def as_sources(given: Any) -> list[Any]:
    """One file or dataset, or a list of them, as a list. A list of dicts is one table."""
    if given is None:
        return []
    is_list = isinstance(given, list | tuple)
    holds_rows = is_list and any(isinstance(item, Mapping) and not hasattr(item, "column_names") for item in given)
    return list(given) if is_list and not holds_rows else [given]


def held_out_files(stage: str, train: list[Any], val: list[Any], test: list[Any]) -> list[Any]:
    """Those that this stage of Lightning's evaluates on. It refuses a stage that has no files."""
    held_out = val if stage in ("fit", "validate") else test or val
    if not (train if stage == "fit" else held_out):
        split = {"fit": "train", "validate": "val"}.get(stage, "test")
        raise UsageError(f"data.{split}_files is not set.")
    return held_out


def source_name(source: Any) -> str:
    return str(source) if isinstance(source, str | PathLike) else f"the {type(source).__name__}"


def read_rows(
    source: Any,
    encoding: str | None = None,
    columns: Collection[str] = (),
    splits: Sequence[str] = TRAINING_SPLITS,
    prompt_column: str | None = None,
) -> Iterator[Row]:
    """The rows of a file, of those that match a pattern, or of a dataset by name or as an object.

    Args:
        source: What to read.
        encoding: That of a text file. By default it is found out.
        columns: Names, besides the usual ones, that tell a CSV file's header from a title above it.
        splits: A dataset of several splits gives the first of these that it has.
        prompt_column: The column of a CSV file whose spaces count, if not one of the usual ones.
    """
    if not isinstance(source, str | PathLike):
        yield from read_object(source, source_name(source), splits)
        return
    try:
        path = Path(source).expanduser()
        if not path.is_file() and _suffix(path) not in _SUFFIXES and names_dataset(str(source)):
            yield from read_dataset(str(source), splits)
            return
        matches = [] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207  (may be absolute)
        for file in matches or [path]:
            yield from _read_file(file, encoding, USUAL_COLUMNS | set(map(plain_name, columns)), prompt_column)
    except UnicodeError as error:
        raise UsageError(f"{source} is not {encoding or 'UTF'} text throughout: {first_line(error)}") from error
    except (OSError, EOFError, RuntimeError, zlib.error) as error:
        raise UsageError(f"Cannot read {source}: {first_line(error)}") from error


def _read_file(path: Path, encoding: str | None, columns: Collection[str], prompt_column: str | None) -> Iterator[Row]:
    if not path.is_file():
        raise UsageError(f"The file {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    if (suffix := _suffix(path)) not in _SUFFIXES:
        raise UsageError(f"Cannot read {path}: prompt files end in {', '.join(_SUFFIXES)}.")
    if suffix == ".parquet":
        yield from read_parquet(path)
        return
    with open_text(path, encoding) as file:
        if suffix in (".csv", ".tsv"):
            yield from read_csv(file, path, columns, prompt_column)
        else:
            yield from (read_lines if suffix == ".txt" else read_json)(file, path)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
