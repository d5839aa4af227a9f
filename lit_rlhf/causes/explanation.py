"""What an experiment, or a look at the metrics, has found."""

from dataclasses import dataclass

from lit_rlhf.events import Baseline, Cause


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    evidence: str
    new_baseline: Baseline | None = None
    # Where a penalty is winning: its name, and the factor on its weight at which it no longer would.
    part: str = ""
    factor: float = 1.0

    @property
    def blames_weights(self) -> bool:
        return self.cause in ("policy", "penalty", "gamed grader", "unknown")

    @property
    def is_outage(self) -> bool:
        return self.cause in ("reward broken", "environment")
