from dataclasses import replace
from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.host import objective_of
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import UsageError


class DualClip(StabilityCallback):
    """Caps the probability ratio where the advantage is negative, which PPO's own clip leaves unbounded.

    Under DPPO it caps the ratio for advantages of either sign, as verl's `clip_ratio_c` does. SAPO and GMPO ignore it.

    Args:
        bound: The cap, which is verl's `clip_ratio_c`. verl uses 3.
        when: Conditions that switch it on for the rest of the run. Without any, it is always on.
    """

    kept = ("switched_on",)

    def __init__(self, bound: float = 3.0, when: When = None, **options: Any) -> None:
        super().__init__(when, **options)
        if not bound > 1:
            raise UsageError(f"{self.name}'s bound must be above 1, not {bound}.")
        self.bound, self.switched_on = bound, False

    def attach(self, trainer: Any, module: Any) -> None:
        self.objective = objective_of(module, self.name)
        if self.switched_on or not self.conditions:
            self._cap()

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if cause is None or self.switched_on:
            return None
        self.switched_on = True
        return Decision("adjust", cause, f"cap the ratio at {self.bound:g} from now on")

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        self._cap()

    def _cap(self) -> None:
        self.objective.clip = replace(self.objective.clip, dual=self.bound)
