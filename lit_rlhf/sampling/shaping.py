"""What stands between the rewards' scores and those that the policy learns from."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.rollout import Rollout

MAX_SCORE = 1e12  # the losses and Adam square it, in fp32


class Shaping:
    """Masks, clips and normalises, in that order. `Rollout.scores` stays as it is, for the logs."""

    def __init__(self, mask_truncated: bool, clip: Sequence[float] | None, normalize: bool) -> None:
        if clip is not None and (len(clip) != 2 or not clip[0] < clip[1]):
            raise UsageError(f"clip_scores must be [low, high], with low below high, not {list(clip)}.")
        self.mask_truncated, self.normalize = mask_truncated, normalize
        self.low, self.high = clip or (-math.inf, math.inf)
        # Of all the run's scores so far: their number, their mean, and their squared distances from it.
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def __call__(self, rollout: Rollout) -> Rollout:
        """Call it once for each iteration, as the running mean and deviation take in its scores."""
        scores = self.masked(rollout, self.clipped(rollout.scores))
        if self.normalize:
            self._take_in(scores[scores.isfinite()])
        greedy = None if rollout.greedy_scores is None else self._normalised(self.clipped(rollout.greedy_scores))
        return replace(rollout, shaped_scores=self._normalised(scores), greedy_scores=greedy)

    def clipped(self, scores: Tensor) -> Tensor:
        """One that is still too large to compute with counts as missing."""
        scores = scores.clamp(self.low, self.high)
        if (is_huge := scores.abs() > MAX_SCORE).any():
            warn(f"Nothing is learnt from scores beyond ±{MAX_SCORE:g}. Scale the reward, or set data.clip_scores.")
        return scores.masked_fill(is_huge, math.nan)

    def masked(self, rollout: Rollout, scores: Tensor) -> Tensor:
        """A masked response is as one with no score: out of the loss, its denominator and its group's baseline."""
        hidden = [self.mask_truncated and info.truncated for info in rollout.infos]
        return scores.masked_fill(torch.tensor(hidden), math.nan)

    def state_dict(self) -> dict[str, float]:
        return {"count": self.count, "mean": self.mean, "squares": self.squares}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.count, self.mean, self.squares = int(state["count"]), state["mean"], state["squares"]

    def _take_in(self, scores: Tensor) -> None:
        for score in scores.tolist():  # Welford's method, in which equal scores leave exactly no spread
            self.count += 1
            step = score - self.mean
            self.mean += step / self.count
            self.squares += step * (score - self.mean)

    def _normalised(self, scores: Tensor) -> Tensor:
        if not self.normalize:
            return scores
        deviation = math.sqrt(self.squares / max(self.count - 1, 1)) or 1.0
        # A greedy score has no part in the deviation, which may be tiny beside it.
        return ((scores - self.mean) / deviation).clamp(-MAX_SCORE, MAX_SCORE)
