"""What travels from a DataModule of demonstrations or pairs to its module. B counts the sequences of all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lit_rlhf.batch import Batch


@dataclass(frozen=True)
class SupervisedBatch:
    """A pair is two neighbouring sequences, the chosen one first."""

    batch: Batch
    origins: Sequence[str]  # [B] the file and line of each sequence's row
    trained_tokens: Tensor  # [B] how many of its tokens the loss mask keeps
    columns: Mapping[str, Tensor]  # [B] each: the module's `row_columns`. `batch.spread` gives them to the tokens
    seconds: Mapping[str, float]  # spent on making it

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def pairs(self) -> int:
        return len(self) // 2

    @property
    def tokens(self) -> int:
        return sum(self.batch.lengths) + sum(map(len, self.batch.prompts[:: self.batch.together]))

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Lightning calls this. Tokens go to the device later, a micro-batch at a time."""
        return self
