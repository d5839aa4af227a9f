"""Holds any number of prompts in little memory."""

import pickle
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, TypeVar, overload

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.columns import Record
from lit_rlhf.rollout import Prompt

T = TypeVar("T")

_IN_MEMORY = 64 * 2**20  # bytes; more go to a temporary file
_BLOCK = 32  # rows that are stored, and so read, together


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    return iter(lambda: list(islice(stream, size)), [])


class _Blocks:
    """Pickled rows. As Python objects, a million of verl's would take gigabytes, on every rank."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._starts, self.count = array("q", [0]), 0
        for block in batched(records, _BLOCK):
            try:
                size = self._file.write(pickle.dumps(list(map(tuple, block))))
            except OSError as error:
                raise UsageError(f"Cannot keep the prompts in {gettempdir()}: {error.strerror}. Set TMPDIR.") from error
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise UsageError(f"A row from {block[0].origin} on is not plain data: {first_line(error)}") from error
            self._starts.append(self._starts[-1] + size)
            self.count += len(block)
        self._file.flush()

    def rows(self, numbers: Iterable[int]) -> Iterator[tuple[Any, ...]]:
        loaded, block = -1, []
        for number in numbers:
            wanted, place = divmod(number, _BLOCK)
            if wanted != loaded:
                self._file.seek(self._starts[wanted])
                loaded, block = wanted, pickle.loads(self._file.read(self._starts[wanted + 1] - self._starts[wanted]))
            yield block[place]


@dataclass(frozen=True)
class PromptStore(Sequence[Prompt]):
    """A sequence of prompts that are made as they are asked for. A slice is a view."""

    _blocks: _Blocks
    _numbers: Sequence[int]
    _finish: Callable[[list[Prompt]], list[Prompt]] = list

    @classmethod
    def of(cls, records: Iterable[Record]) -> "PromptStore":
        blocks = _Blocks(records)
        return cls(blocks, range(blocks.count))

    def select(self, rows: Iterable[int]) -> "PromptStore":
        return replace(self, _numbers=array("q", (self._numbers[row] for row in rows)))

    def through(self, finish: Callable[[list[Prompt]], list[Prompt]]) -> "PromptStore":
        """A view whose prompts have been through `finish`."""
        return replace(self, _finish=finish)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Prompt]:
        for rows in batched(self._blocks.rows(self._numbers), 256):
            yield from self._finish([Prompt.of(row) for row in rows])

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> "PromptStore": ...

    def __getitem__(self, index: int | slice) -> "Prompt | PromptStore":
        if isinstance(index, slice):
            return replace(self, _numbers=self._numbers[index])
        (row,) = self._blocks.rows([self._numbers[index]])
        return self._finish([Prompt.of(row)])[0]
