"""Tells a file's format by what it holds, whatever its name.

The limit is 512 MiB, and text may be gzipped.

- The console output of verl is read with Ray's prefixes and colours, and so is that of TRL, ms-swift and OpenRLHF.
- `trainer_state.json` is written only with a checkpoint, so it lacks the steps since the last one.
- JSON lines may come from verl's file logger, ms-swift's `logging.jsonl`, or anything that has a step. An inner
  object's names become `outer/inner`.
- JSON and parquet hold a list of rows, or a list for each column.
- CSV and TSV hold a column for each metric, or the columns `tag` and `value`, or a chart's export from Weights &
  Biases. They are read as prompt files are, and decimal commas and percentages are understood.
- TensorBoard's event files need the package `tensorboard`. The files of one folder continue each other, and so do the
  dated folders that transformers makes.
- A run folder of Weights & Biases is read from its file `run-ID.wandb`, online or offline. Nothing is fetched from a
  server.

A folder is searched five levels deep, for event files, `.wandb` files, state files, and names that end in `.log`,
`.out`, `.txt`, `.csv`, `.tsv` or `.jsonl`. Where several files agree on the scores they are one run, and the file with
the most steps is read.

A half-written last line is left out. In a finished CSV file, a last cell that breaks off in its digits cannot be told
from a whole one.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.logs import event_files, wandb_files
from lit_rlhf.logs.console import read_console
from lit_rlhf.logs.json_files import read_json
from lit_rlhf.logs.records import Source, from_rows
from lit_rlhf.logs.tables import find_table, read_table, step_column
from lit_rlhf.prompts.text import open_text

MAX_MIB = 512
_SIGNATURE = 64  # bytes


def read_source(path: Path, chosen: Sequence[str] = (), encoding: str | None = None, is_live: bool = False) -> Source:
    """`chosen` are the user's names for the step. Of a file that `is_live`, only whole lines count."""
    with _named_failures(path):
        if path.stat().st_size > MAX_MIB * 2**20:
            raise _too_long(path)
        if path.is_file() and (source := _read_binary(path, chosen)):
            return source
        # A pipe cannot be read twice, so its encoding is not looked for.
        with open_text(path, encoding or (None if path.is_file() else "utf-8"), errors="replace") as file:
            text = file.read(MAX_MIB * 2**20 + 1)
    if len(text) > MAX_MIB * 2**20:
        raise _too_long(path)
    text = text.lstrip("\0")  # a file that was truncated under its writer begins with a hole
    if source := read_json(text, chosen):
        return source
    text = text[: text.rfind("\n") + 1] if is_live else text
    table = find_table(path, text, chosen)
    if (table is None or step_column(table, chosen) is None) and (source := read_console(text, chosen)):
        return source
    if table and (step_column(table, chosen) is not None or path.suffix.lower() in (".csv", ".tsv")):
        return read_table(table, text, chosen)
    return Source("text", [])


def _read_binary(path: Path, chosen: Sequence[str]) -> Source | None:
    with path.open("rb") as file:
        start = file.read(_SIGNATURE)
    if event_files.MARK in start:
        return event_files.read_event_file(path.read_bytes(), path)
    if start.startswith(wandb_files.MARK):
        return wandb_files.read_wandb_file(path.read_bytes(), chosen)
    if start.startswith(b"PAR1"):
        return _read_parquet(path, chosen)
    if start.startswith(b"PK\x03\x04"):
        raise UsageError(f"{path} is a workbook or an archive. Save it as CSV, or unpack it.")
    return None


def _read_parquet(path: Path, chosen: Sequence[str]) -> Source:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}") from error
    return from_rows("parquet", [{key: row[key] for key in row if row[key] is not None} for row in rows], chosen)


def _too_long(path: Path) -> UsageError:
    return UsageError(f"{path} is too long: the limit for such a file is {MAX_MIB} MiB.")


@contextmanager
def _named_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
