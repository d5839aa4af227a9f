"""Notices a sampler that disagrees with the trainer by more than precision or staleness explains."""

from collections import deque

import torch

from lit_rlhf.conditions.engine_gap import FP32_LIMIT, HALF_PRECISION_LIMIT, staleness_allowance
from lit_rlhf.errors import EngineError, warn
from lit_rlhf.rollout import Rollout

PATIENCE = 3  # iterations
LONGEST_LAG = 1000


class MismatchAlarm:
    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.tolerated = 0.0  # the gap that a tight correction makes up for
        self.step_kls: deque[float] = deque(maxlen=LONGEST_LAG)
        self.noise = 0.0  # the last gap that precision alone explains
        self.streak, self._has_agreed, self._gap = 0, False, ""

    def allowance(self, rollout: Rollout, trainer_dtype: torch.dtype) -> tuple[float, str]:
        """The limit of kl/engine for this batch, and what sets it."""
        if self.limit is not None:
            return self.limit, "max_engine_kl"
        origin, cut = rollout.origin, rollout.truncation
        dtype = trainer_dtype if origin.dtype == torch.float32 else origin.dtype
        allowed = FP32_LIMIT if dtype == torch.float32 else HALF_PRECISION_LIMIT
        explained_by = str(dtype).removeprefix("torch.")
        if lag := origin.staleness:
            largest = sorted(list(self.step_kls)[-lag - 2 :])[-lag:]  # two more, as one reading may be low by chance
            allowed += staleness_allowance(largest, cut.top_p, cut.top_k)
            explained_by = f"a staleness of {lag}"
        return (self.tolerated, "the tight correction") if self.tolerated > allowed else (allowed, explained_by)

    def check(self, engine_kl: float, rollout: Rollout, trainer_dtype: torch.dtype) -> bool:
        """Whether the batch can be learnt from."""
        origin, (allowed, explained_by) = rollout.origin, self.allowance(rollout, trainer_dtype)
        if not engine_kl > allowed:
            self.streak, self._has_agreed = 0, True
            self.noise = self.noise if origin.is_stale or self.tolerated else engine_kl
            return True
        self.streak += 1
        self._gap = (
            f"{origin.engine} and the trainer disagree: kl/engine is {engine_kl:.2g}, where {explained_by} allows "
            f"{allowed:.2g}."
        )
        warn(f"{self._gap} Nothing is learnt from this batch, and {PATIENCE} such in a row end the run.")
        return False

    @property
    def is_lasting(self) -> bool:
        return self.streak >= PATIENCE

    def require_agreement(self) -> None:
        """At the end of the run, when it has been saved."""
        if not (self.is_lasting or (self.streak and not self._has_agreed)):
            return
        cause = (
            "They agreed before, so it probably missed a weight update, kept its prefix cache, or was restarted."
            if self._has_agreed
            else "They never agreed, so it probably has other weights, quantises them, or samples differently."
        )
        self.streak = 0
        raise EngineError(f"{self._gap} {cause} If you expect this gap, raise model.max_engine_kl.")
