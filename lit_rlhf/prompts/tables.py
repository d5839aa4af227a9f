"""Reads tables that have types: parquet files, Hugging Face datasets, and rows that are in memory already."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.rows import MAX_NESTING, MAX_ROW_SIZE, Row, require_shallow, too_deep, too_large

_BATCH, _BATCH_BYTES = 1024, 2**25  # rows with images take megabytes each
_COLON = re.compile(r":(?![^\[]*\])")  # but not that of train[:100]
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = min((_rows_at_once(group.num_rows, group.total_byte_size) for group in groups), default=_BATCH)
            yield from _arrow_rows(file.iter_batches(size, use_threads=False), str(path))
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise UsageError(f"{path} is not a readable parquet file: {first_line(error)}") from error


def names_dataset(source: str) -> bool:
    """Whether it is a folder or a name on the hub, perhaps with :CONFIG and :SPLIT."""
    name = _COLON.split(source)[0]
    path = Path(name).expanduser()
    return path.is_dir() or (bool(_HUB_NAME.fullmatch(name)) and not path.parent.exists())


def read_dataset(source: str, splits: Sequence[str]) -> Iterator[Row]:
    """`NAME[:CONFIG][:SPLIT]`. Without a split, the first of `splits` that it has."""
    try:
        import datasets
    except ImportError as error:
        raise UsageError(f"{source} is no file. To read it as a Hugging Face dataset: pip install datasets") from error
    name, *choices = _COLON.split(source)
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        if any((Path(name) / file).is_file() for file in ("state.json", "dataset_dict.json")):
            dataset, splits = datasets.load_from_disk(name), choices or splits
        else:
            has_config = len(choices) > 1 or (choices and choices[0] in datasets.get_dataset_config_names(name))
            config = choices.pop(0) if has_config else None
            dataset = datasets.load_dataset(name, config, split=":".join(choices) or None)
    except Exception as error:  # the hub, fsspec and datasets share no base class
        problem = " ".join(str(error).split())
        raise UsageError(f"{source} is no file, and does not load as a Hugging Face dataset: {problem:.400}") from error
    return read_object(dataset, source, splits)


def read_object(table: Any, name: str, splits: Sequence[str]) -> Iterator[Row]:
    """A Dataset, a DatasetDict, a DataFrame, or any iterable of dicts."""
    if isinstance(table, Mapping):
        if (split := next((split for split in splits if split in table), None)) is None:
            raise UsageError(
                f"{name} has no split {' or '.join(map(repr, splits))}, only {', '.join(map(repr, table))}. "
                "Choose one, as in NAME:SPLIT."
            )
        table = table[split]
    # A transform exists only in the rows that a dataset gives out, and not in its table.
    if hasattr(table, "with_format") and getattr(table, "format", {}).get("type") != "custom":
        return _arrow_rows(table.with_format("arrow").iter(_BATCH), name)
    if hasattr(table, "iloc"):
        return _frame_rows(table, name)
    if not isinstance(table, Iterable):
        raise UsageError(f"{name} must be a file, a dataset or a list of rows, not {table!r:.40}.")
    return _plain_rows(table, name)


def _frame_rows(frame: Any, name: str) -> Iterator[Row]:
    """Through Arrow, which turns NumPy's arrays and numbers into Python's."""
    import pyarrow

    try:
        table = pyarrow.Table.from_pandas(frame, preserve_index=False)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UsageError(f"{name} is no typed table: {cause:.400}. Pass its to_dict('records') instead.") from error
    return _arrow_rows(table.to_batches(_BATCH), name)


def _plain_rows(rows: Iterable[Any], name: str) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        origin = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            raise UsageError(f'{origin} is not a dict such as {{"prompt": "..."}}.')
        require_shallow(row, origin)
        yield origin, dict(row)


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(rows * _BATCH_BYTES // size, 1), _BATCH) if rows and size else _BATCH


def _slices(batch: Any) -> Iterator[Any]:
    step = _rows_at_once(len(batch), batch.nbytes)
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _arrow_rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    first = 1
    for batch in chain.from_iterable(map(_slices, batches)):
        _require_limits(batch, name, first)
        names, encoded = batch.schema.names, [column for column in batch.schema if _holds_json(column.type)]
        for number, cells in enumerate(zip(*(column.to_pylist() for column in batch.columns), strict=True), first):
            origin, row = f"{name}, row {number}", dict(zip(names, cells, strict=True))
            for column in encoded:
                row[column.name] = _decoded(row[column.name], column.type, f"{origin}, column {column.name!r}")
            yield origin, row
        first += len(batch)


def _require_limits(batch: Any, name: str, first: int) -> None:
    for column in batch.schema:
        if _depth(column.type) >= MAX_NESTING:
            raise too_deep(f"{name}, column {column.name!r}")
    if batch.nbytes > MAX_ROW_SIZE:
        for row in range(len(batch)):
            if batch.slice(row, 1).nbytes > MAX_ROW_SIZE:
                raise too_large(f"{name}, row {first + row}")


def _decoded(value: Any, kind: Any, origin: str) -> Any:
    """`datasets` stores a field as JSON text if its rows differ in type or in keys, as messages with tools do."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(value, str):
        return _parsed(value, origin)
    inner = _inner_types(kind)
    if isinstance(value, dict):
        return {key: _decoded(item, each, origin) for (key, item), each in zip(value.items(), inner, strict=True)}
    if isinstance(value, tuple):  # a map's key and item
        return tuple(_decoded(item, each, origin) for item, each in zip(value, inner, strict=True))
    return [_decoded(item, inner[0], origin) for item in value]


def _parsed(text: str, origin: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep(origin) from error
    except ValueError as error:
        raise UsageError(f"{origin} is marked as JSON, but is not: {first_line(error)}") from error
    require_shallow([value], origin)
    return value


def _holds_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json" or any(map(_holds_json, _inner_types(kind)))


def _depth(kind: Any) -> int:
    return max((1 + _depth(inner) for inner in _inner_types(kind)), default=0)


def _inner_types(kind: Any) -> list[Any]:
    return [kind.field(index).type for index in range(kind.num_fields)]
