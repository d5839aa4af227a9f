from typing import Any

from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import require_between, require_positive


class ScaleKL(CoefficientCallback):
    """Scales the KL coefficient when a condition fires. It can run beside a controller.

    Args:
        when: Conditions, any one of which triggers it. Give them a cooldown, or it scales at every step.
        factor: What the coefficient is multiplied by; below 1 it weakens the penalty.
        floor: Lower bound of the coefficient. Above 0, this raises one that was 0.
        ceiling: Upper bound of the coefficient.
    """

    needs_when = True

    def __init__(
        self, when: When, factor: float = 2.0, *, floor: float = 0.0, ceiling: float = 10.0, **options: Any
    ) -> None:
        super().__init__(when, **options)
        require_positive(factor=factor, ceiling=ceiling)
        require_between(0, ceiling, floor=floor)
        self.factor, self.floor, self.ceiling = factor, floor, ceiling

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if cause is None:
            return None
        remedy = f"multiply {self.coefficient.attribute} by {self.factor:g}"
        return Decision("adjust", cause, f"{remedy}, to {self.floor:g} at least" if self.floor else remedy)

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        self.coefficient.value = self.coefficient.scaled(self.factor, self.floor, self.ceiling)
