"""The kl/engine that precision and staleness explain. The trainer ends a run by it, and the report judges one."""

import math
from collections.abc import Sequence

FP32_LIMIT, HALF_PRECISION_LIMIT = 1e-4, 1e-2
# kl/step is measured partway through an iteration, or on few responses, so it can understate the whole.
_STALENESS_MARGIN = 20.0


def staleness_allowance(step_kls: Sequence[float], top_p: float, top_k: float | None) -> float:
    """For a sampler that runs behind by the iterations which had these step KLs."""
    # A small KL is a squared distance, and momentum lines the steps up: n of them make n² times the gap of one.
    distance = sum(math.sqrt(max(step_kl, 0.0)) for step_kl in step_kls)
    # The slightest change of weights can let a token in or out, which moves the others' log-probs by up to this.
    jump = -math.log(top_p) + (math.log1p(1 / top_k) if top_k else 0.0)
    return _STALENESS_MARGIN * distance**2 + jump**2 / 2
