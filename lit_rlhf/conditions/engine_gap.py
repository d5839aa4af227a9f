"""The kl/engine that precision and overlap explain. The trainer ends a run by it, and the report judges one."""

import math

FP32_LIMIT, HALF_PRECISION_LIMIT = 1e-4, 1e-2
# kl/step is measured partway through an iteration, or on few responses, so it can understate the whole.
_STALENESS_MARGIN = 20.0


def overlap_allowance(step_kl: float, top_p: float, top_k: float | None) -> float:
    """For a sampler that runs one iteration behind."""
    # The slightest change of weights can let a token in or out, which moves the others' log-probs by up to this.
    jump = -math.log(top_p) + (math.log1p(1 / top_k) if top_k else 0.0)
    return _STALENESS_MARGIN * step_kl + jump**2 / 2
