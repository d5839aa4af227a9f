"""Penalties on a response's length, to add to another reward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError, require_between, require_positive
from lit_rlhf.rewards.base import Reward

if TYPE_CHECKING:
    from lit_rlhf.rollout import Sample


class LengthPenalty(Reward):
    """Subtracts a penalty for each token that the policy wrote.

    Args:
        per_token: What one token takes off the score.
        free_tokens: Tokens that cost nothing.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_shaping = True

    def __init__(
        self, per_token: float = 0.001, free_tokens: int = 0, *, name: str = "length", weight: float = 1.0
    ) -> None:
        super().__init__(name, weight)
        require_between(0, per_token=per_token, free_tokens=free_tokens)
        self.per_token, self.free_tokens = per_token, free_tokens

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        return [self.per_token * min(self.free_tokens - sum(_tokens(sample)), 0) for sample in samples]


class OverlongPenalty(Reward):
    """DAPO's soft penalty: it falls from 0 to -1 over the last tokens before the length limit.

    Args:
        max_tokens: The length at which it reaches -1, in tokens. Usually data.max_new_tokens.
        buffer_tokens: How many tokens earlier it sets in.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_shaping = True

    def __init__(self, max_tokens: int, buffer_tokens: int, *, name: str = "overlong", weight: float = 1.0) -> None:
        super().__init__(name, weight)
        require_positive(max_tokens=max_tokens)
        require_between(1, max_tokens, buffer_tokens=buffer_tokens)
        self.max_tokens, self.buffer_tokens = max_tokens, buffer_tokens

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        shares_left = ((self.max_tokens - len(_tokens(sample))) / self.buffer_tokens for sample in samples)
        return [min(max(share, 0.0), 1.0) - 1 for share in shares_left]


def _tokens(sample: Sample) -> tuple[bool, ...]:
    """For each one, whether the policy wrote it."""
    if sample.response and not sample.response_ids:
        raise UsageError(f"A length penalty counts tokens, and {sample.prompt.origin} has none. Give --tokenizer.")
    return sample.own_tokens
