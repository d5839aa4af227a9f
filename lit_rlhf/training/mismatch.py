"""Ends a run whose sampler disagrees with the trainer by more than precision or overlap explains."""

from collections import deque

import torch

from lit_rlhf.conditions.engine_gap import FP32_LIMIT, HALF_PRECISION_LIMIT, overlap_allowance
from lit_rlhf.errors import UsageError
from lit_rlhf.rollout import Rollout


class MismatchAlarm:
    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.step_kls: deque[float] = deque(maxlen=3)

    def check(self, engine_kl: float, rollout: Rollout, trainer_dtype: torch.dtype) -> None:
        origin, cut = rollout.origin, rollout.truncation
        dtype = trainer_dtype if origin.dtype == torch.float32 else origin.dtype
        allowed = FP32_LIMIT if dtype == torch.float32 else HALF_PRECISION_LIMIT
        explained_by = str(dtype).removeprefix("torch.")
        if origin.is_stale:
            allowed += overlap_allowance(max(self.step_kls, default=0), cut.top_p, cut.top_k)
            explained_by = "overlap"
        if self.limit is not None:
            allowed, explained_by = self.limit, "max_engine_kl"
        if not engine_kl > allowed:
            return
        cause = (
            "They agreed before, so it probably missed a weight update, kept its prefix cache, or was restarted."
            if self.step_kls
            else "They never agreed, so it probably has other weights, quantises them, or samples differently."
        )
        raise UsageError(
            f"{origin.engine} and the trainer disagree: kl/engine is {engine_kl:.2g}, where {explained_by} allows "
            f"{allowed:.2g}. {cause} If you expect this gap, raise model.max_engine_kl."
        )
