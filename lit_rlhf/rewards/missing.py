"""Decides when a reward has left too many responses without a score.

A response is unscored if one of its rewards is missing, or if all of them abstained by returning `None`. Penalties,
functions with `is_shaping: true` and rewards of weight 0 do not count as a score. The first failure of each kind gets a
warning with its row and cause.

The run saves and ends once a reward has left more than `max_missing` (half) of a batch unscored in `patience` (10)
iterations in a row; a validation counts with its iteration. A reward that has never given a score ends it after 3
batches, or after the first if it crashed. `patience` does not end a run whose updates `Rollback` has paused.

A function's NaN, infinity or number beyond float32's ±3.4e38 is `invalid`. A total beyond ±1e12 would overflow fp32 in
the update, so it counts as missing too, unless `data.clip_scores` has clipped it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lit_rlhf.errors import EngineError, warn
from lit_rlhf.rewards.base import Reward, Verdict

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt

_BATCHES_FOR_A_FIRST_SCORE = 3


class ScoringError(EngineError):
    """Scoring gave out between iterations. As when the engine does, the run can be saved as it stands."""


class MissingScores:
    """Follows one reward from batch to batch."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        self._bad_batches = self._counted_step = 0
        self._has_worked = False
        self._warned_of: set[str] = set()

    def review(self, prompts: Sequence[Prompt], verdicts: Sequence[Verdict], unscored: Sequence[bool]) -> None:
        """Warn of each kind of failure once, and raise `ScoringError` if there are too many."""
        # To abstain is no fault where another reward gives the score.
        lost = [
            (prompt, verdict)
            for prompt, verdict, is_unscored in zip(prompts, verdicts, unscored, strict=True)
            if verdict.failed or (verdict.score is None and is_unscored)
        ]
        self._has_worked |= len(lost) < len(prompts)
        self._count(is_bad=len(lost) > self.reward.max_missing * len(prompts))
        if not lost:
            return
        outcome = Counter(verdict.outcome for _, verdict in lost).most_common(1)[0][0]
        prompt, verdict = next(pair for pair in lost if pair[1].outcome == outcome)
        problem = f"The reward {self.reward.name!r} gave no score to {len(lost)} of {len(prompts)} responses"
        cause = f"For {prompt.origin or 'one of them'}, {verdict.detail.rstrip('.')}."
        if self._bad_batches >= self._patience(outcome):
            unit = "iterations" if self._has_worked and self._counted_step else "batches"
            streak = f", and to too few in {self._bad_batches} {unit} in a row" if self._bad_batches > 1 else ""
            raise ScoringError(f"{problem}{streak}. {cause}")
        if verdict.failed and outcome not in self._warned_of:
            self._warned_of.add(outcome)
            warn(f"{problem}. {cause}")

    def _count(self, is_bad: bool) -> None:
        """In a run, an iteration counts once, or one validation's many batches would use the patience up."""
        progress = self.reward.progress
        is_repeat = self._has_worked and self._bad_batches > 0 and 0 < progress.global_step == self._counted_step
        if not is_bad:
            self._bad_batches = 0
        elif not is_repeat:
            self._bad_batches += 1
        self._counted_step = progress.global_step

    def _patience(self, outcome: str) -> int:
        if self._has_worked:
            return self.reward.patience
        # A reward that has only ever crashed is broken, not in a bad spell.
        return min(self.reward.patience, 1 if outcome == "crashed" else _BATCHES_FOR_A_FIRST_SCORE)
