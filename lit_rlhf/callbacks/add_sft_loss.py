from typing import Any

from lit_rlhf.callbacks.base import CoefficientCallback, Decision, announce_baseline
from lit_rlhf.conditions import ChosenUnlikely, Reading, When
from lit_rlhf.errors import require_between, require_positive


class AddSFTLoss(CoefficientCallback):
    """Adds an SFT loss on the chosen responses to DPO's when they become unlikely, and doubles it while that lasts.

    Args:
        when: Conditions, any one of which triggers it. By default `ChosenUnlikely`, with a cooldown of 20 steps.
        first_coef: The SFT loss's initial coefficient.
        max_coef: Upper bound of that coefficient.
    """

    kept = ("raises", "cause", "before")

    def __init__(
        self,
        when: When = None,
        *,
        first_coef: float = 0.25,
        max_coef: float = 1.0,
        attribute: str = "sft_coef",
        **options: Any,
    ) -> None:
        super().__init__(when or ChosenUnlikely(cooldown=20), attribute=attribute, **options)
        require_positive(first_coef=first_coef)
        require_between(first_coef, max_coef=max_coef)
        self.first_coef, self.max_coef, self.raises = first_coef, max_coef, 0
        self.cause: str | None = None
        self.before: dict[int, float] = {}  # the factor, by the last step that it held for

    def decide(self, reading: Reading) -> Decision | None:
        self.cause = self.fired(reading) or self.cause
        return None

    def plan(self, progress: float) -> Decision | None:
        """Before a step, so that the new baseline begins with the new loss."""
        cause, self.cause = self.cause, None
        now = self.coefficient.value if self.coefficient.is_bound else self._unbound_coef()
        if cause is None or now >= self.max_coef:
            return None
        self.raises += 1
        raised = min(max(2 * now, self.first_coef), self.max_coef)
        return Decision("adjust", cause, f"add {raised:g} times their SFT loss", raised, new_baseline="all")

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        self.before[trainer.global_step] = self.coefficient.value
        self.coefficient.value = decision.value
        announce_baseline(trainer, "all")  # the loss is another one now

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        self.cause = None
        for undone in sorted((at for at in self.before if at > step), reverse=True):  # of weights that are gone
            self.coefficient.value = self.before.pop(undone)

    def _unbound_coef(self) -> float:
        """In a replay, what it would have come to."""
        return self.first_coef * 2 ** (self.raises - 1) if self.raises else 0.0
