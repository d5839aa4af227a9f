"""Cuts the prompts into batches, alike on every rank.

Both loaders have a length, since Lightning fetches ahead from one that has none.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.difficulty import Difficulty
from lit_rlhf.prompts.store import PromptStore
from lit_rlhf.rollout import Prompt


@dataclass(frozen=True)
class PromptBatch:
    prompts: Sequence[Prompt]
    seed: int
    for_training: bool
    follows_update: bool = True  # whether the weights may have changed since the batch before
    rows: Sequence[int] = ()  # in training, the prompts' places in the data


def derive_seed(*parts: int) -> int:
    """A seed for this combination, unrelated to that of any neighbouring one."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> np.uint64(1))


class TrainingBatches:
    """An epoch of full batches. A checkpoint keeps its place in the data.

    It moves on only when told to, so a batch whose sampling failed comes again after a resume.
    """

    size_option = "prompts_per_iteration"
    keeps_rest = False  # whether an epoch ends in a smaller batch

    def __init__(self, prompts: Sequence[Prompt], size: int, seed: int, shuffle: bool, digest: int = 0) -> None:
        self.prompts, self.size, self.shuffle, self.digest = prompts, size, shuffle, digest
        self.seed, self.epoch, self.offset = seed, 0, 0
        self.difficulty: Difficulty | None = None

    def __len__(self) -> int:
        return self._batches_in(len(self.prompts))

    def __iter__(self) -> Iterator[PromptBatch]:
        return (self.current() for _ in range(len(self)))

    def current(self, ahead: int = 0) -> PromptBatch:
        """The next batch, or the one that comes `ahead` batches after it."""
        epoch, offset = self._place(ahead)
        rows = self._order(epoch)[offset : offset + self.size]
        prompts = (
            list(self.prompts.select(rows))
            if isinstance(self.prompts, PromptStore)
            else [self.prompts[row] for row in rows]
        )
        return PromptBatch(prompts, derive_seed(self.seed, epoch, offset), True, not ahead, rows)

    def advance(self, batches: int = 1) -> None:
        self.epoch, self.offset = self._place(batches)
        if self.difficulty:
            self.difficulty.forget_before(self.epoch)

    def state_dict(self) -> dict[str, Any]:
        place = {"seed": self.seed, "epoch": self.epoch, "offset": self.offset, "digest": self.digest}
        return place | self._options() | ({"difficulty": self.difficulty.state_dict()} if self.difficulty else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.difficulty and "difficulty" in state and "train_files" not in self._changed(state):
            self.difficulty.load_state_dict(state["difficulty"])
        self.seed, self.epoch, self.offset = state["seed"], state["epoch"], state["offset"]
        if reordered := [option for option in self._changed(state) if option != self.size_option]:
            warn(f"data.{reordered[0]} has changed, so a new pass over the prompts begins.")
            self.epoch, self.offset = self.epoch + 1, 0

    def require_same_epochs(self, state: dict[str, int]) -> None:
        if changed := self._changed(state):
            raise UsageError(
                f"data.{changed[0]} has changed, so an epoch is no longer what this run has counted. "
                "Change it back, or set trainer.max_steps in place of trainer.max_epochs."
            )

    def _changed(self, state: dict[str, int]) -> list[str]:
        is_edited = state.get("digest", self.digest) != self.digest  # format 1 may have none
        changed = [option for option, value in self._options().items() if state.get(option) != value]
        return changed + ["train_files"] * is_edited

    @cached_property
    def checksum(self) -> int:
        """Of the count and a few prompts, as they are sampled from. Where the files lie does not matter."""
        count = len(self.prompts)
        some = [self.prompts[row].content for row in range(0, count, count // 16 + 1)]
        return zlib.crc32(ascii([count, some]).encode())

    def _order(self, epoch: int) -> Any:
        count = len(self.prompts)
        order = _shuffled(count, derive_seed(self.seed, epoch)) if self.shuffle else range(count)
        if self.difficulty is None:
            return order
        return self.difficulty.draw(epoch, np.asarray(order), derive_seed(self.seed, epoch, 0, 0))

    def _options(self) -> dict[str, int]:
        """What the place depends on."""
        return {self.size_option: self.size, "shuffle": self.shuffle, "train_files": self.checksum}

    def _batches_in(self, rows: int) -> int:
        return math.ceil(rows / self.size) if self.keeps_rest else rows // self.size

    def _place(self, ahead: int) -> tuple[int, int]:
        left = self._batches_in(max(len(self.prompts) - self.offset, 0))
        if ahead < left:
            return self.epoch, self.offset + ahead * self.size
        epochs, batches = divmod(ahead - left, len(self))
        return self.epoch + 1 + epochs, batches * self.size


@lru_cache(maxsize=2)  # batches that are sampled ahead may be of the next pass
def _shuffled(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


@dataclass(frozen=True)
class ValidationBatches:
    """Every prompt once, with the same seeds each time, so that two scores differ by the policy alone."""

    prompts: Sequence[Prompt]
    size: int

    def __len__(self) -> int:
        return math.ceil(len(self.prompts) / self.size)

    def __iter__(self) -> Iterator[PromptBatch]:
        for start in range(0, len(self.prompts), self.size):
            prompts = list(self.prompts[start : start + self.size])
            yield PromptBatch(prompts, derive_seed(start), for_training=False, follows_update=start == 0)
