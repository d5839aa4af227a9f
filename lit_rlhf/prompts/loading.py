"""Reads a run's training and validation prompts, in one pass over each file.

Every row is read and checked at the start. Beyond 64 MiB, each rank keeps the rows in a temporary file under `TMPDIR`,
and a prompt is tokenised when a batch takes it. Two shortcuts keep the start quick:

- After the first 2,048 prompts, one is tokenised at the start only if it has more bytes than the limit has tokens. So a
  limit below most prompts' size in bytes makes the start several times slower. The engine's longest sequence is sized
  by those bytes too.
- After the first 20,000, the rewards do not check a row whose ground truth, data source and column names they have seen
  together.
"""

import gc
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from lit_rlhf.errors import warn
from lit_rlhf.prompts.columns import Columns, Record
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.prompts.files import VALIDATION_SPLITS
from lit_rlhf.prompts.lengths import LengthCheck
from lit_rlhf.prompts.store import PromptStore

CHECKED_IN_FULL = 20_000  # training prompts
_ANSWER_COLUMNS = ("tests", "test", "test_list", "input_output", "solution")


@dataclass(frozen=True)
class LoadedPrompts:
    """Prompts have no `ids` until they go through `encoder`, which happens as a batch takes them."""

    train: PromptStore
    val: PromptStore
    to_check: PromptStore  # for the rewards: the validation prompts, and then training prompts of every kind
    encoder: PromptEncoder
    longest: int  # tokens
    digest: int  # of every training prompt and its ground truth


def load_prompts(train: Sequence[Any], val: Sequence[Any], columns: Columns, encoder: PromptEncoder) -> LoadedPrompts:
    lengths, overlap, kinds, digest = LengthCheck(encoder), _Overlap(), _Kinds(), _Digest()
    val_records = overlap.note(lengths.fitting(columns.read(val, VALIDATION_SPLITS)))
    train_records = kinds.note(overlap.compare(lengths.fitting(digest.note(columns.read(train)))))
    with _no_collections():
        every = PromptStore.of(chain(val_records, train_records))
    held_out = overlap.held_out
    to_check = every.select(chain(range(held_out), (held_out + row for row in kinds.rows)))

    given = encoder.template_args.get("chat_template")
    template = f"chat_template {given or encoder.tokenizer.chat_template}" if lengths.has_chat else ""
    for name in encoder.template_args:
        if name not in template:
            cause = "the chat template does not read it" if template else "no prompt is a chat. Set data.chat"
            warn(f"chat_template_args has {name!r}, which has no effect: {cause}.")
    # A normaliser may, rarely, make more tokens than bytes. Then that prompt is cut, and the engine is safe.
    encoder = replace(encoder, max_tokens=lengths.longest)
    return LoadedPrompts(every[held_out:], every[:held_out], to_check, encoder, lengths.longest, digest.value)


@contextmanager
def _no_collections() -> Iterator[None]:
    """Rows make no cycles, but so many of them would have the collector walk all of torch again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Digest:
    value = 0

    def note(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            answers = [record.ground_truth, *map(record.columns.get, _ANSWER_COLUMNS)]
            answers += [(Path(image.path).name, image.width, image.height) for image in record.images]
            self.value = zlib.crc32(f"{record.text}\0{answers}".encode(errors="replace"), self.value)
            yield record


class _Kinds:
    """Chooses what the rewards check. Far into a file, it skips a row with an earlier one's truth, source and names."""

    def __init__(self) -> None:
        self.rows = array("q")

    def note(self, records: Iterable[Record]) -> Iterator[Record]:
        seen = set()
        for row, record in enumerate(records):
            truth, source = record.ground_truth, record.columns.get("data_source", "")
            is_plain = isinstance(truth, (str, int)) and isinstance(source, str)
            kind = hash((repr(truth), source, bool(record.images), *record.columns)) if is_plain else None
            if row < CHECKED_IN_FULL or kind is None or kind not in seen:
                self.rows.append(row)
                seen.add(kind)
            yield record


class _Overlap:
    """Finds the validation prompts that are among the training prompts too."""

    def __init__(self) -> None:
        self.held_out = 0
        self._origins: dict[str, list[str]] = {}

    def note(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self._origins.setdefault(_wording(record), []).append(record.origin)
            self.held_out += 1
            yield record

    def compare(self, records: Iterable[Record]) -> Iterator[Record]:
        shared, example = 0, ""
        for record in records:
            if self._origins and (origins := self._origins.pop(_wording(record), None)):
                shared, example = shared + len(origins), example or f"{origins[0]} is {record.origin}"
            yield record
        if shared:
            warn(
                f"{shared} of {self.held_out} validation prompts are training prompts too ({example}), "
                "so the overlap will flatter val/score."
            )


def _wording(record: Record) -> str:
    """The same for a text and for a chat that asks it, whatever the letter case and the system prompt."""
    content = record.content
    if not isinstance(content, str):
        content = "\n".join([message["content"] for message in content if message["role"] != "system"])
    return "\0".join([content.strip().lower(), *(image.path for image in record.images)])
