from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.conditions.base import Window
from lit_rlhf.errors import UsageError, require_between


class KLSchedule(CoefficientCallback):
    """Sets the KL coefficient at the start of each phase of the run, and leaves it alone in between.

    Args:
        phases: Pairs of the fraction of the run at which a phase starts, and its coefficient.
        end: The fraction of the run at which it releases the coefficient, so that `AdaptiveKL(start=...)` can take
            over.
    """

    kept = ("current",)

    def __init__(self, phases: Sequence[tuple[float, float]], end: float = 1.0, **options: Any) -> None:
        super().__init__(when=None, **options)
        if not phases:
            raise UsageError(f"{self.name} needs at least one phase, such as [0.0, 0.05].")
        edges = [*(start for start, _ in phases), end]
        self.phases = [(Window(*pair), float(coef)) for pair, (_, coef) in zip(pairwise(edges), phases, strict=True)]
        require_between(0, coefficient=min(coef for _, coef in self.phases))
        self.owns = Window(edges[0], end)
        self.current: tuple[float, float] | None = None

    def windows(self) -> list[Window]:
        return [window for window, _ in self.phases]

    def plan(self, progress: float) -> Decision | None:
        for window, coef in self.phases:
            if progress in window and self.current != (window.start, coef):
                self.current = (window.start, coef)
                cause = f"the phase from {window.start:.0%} of the run begins"
                return Decision("adjust", cause, f"set {self.coefficient.attribute} to {coef:g}", coef)
        return None

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        self.coefficient.value = decision.value
