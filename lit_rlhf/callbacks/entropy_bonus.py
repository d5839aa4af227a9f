import math
from typing import Any

from torch import Tensor

from lit_rlhf.algorithms.kl_control import steer
from lit_rlhf.algorithms.losses import Tokens
from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.host import objective_of
from lit_rlhf.conditions import Reading, When
from lit_rlhf.conditions.base import MEMORY
from lit_rlhf.errors import UsageError, require_positive, warn_idle

LEAST_SHARE = 0.01  # of `coef`, that steering may fall to
CLIMB, CUT = 1.5, 0.1


class EntropyBonus(StabilityCallback):
    """Adds an entropy bonus to the loss: always, once a condition has fired, or just enough to hold a target.

    A bonus with no target is cut to a tenth when a rollback undoes a climb in entropy, or the retry would climb again.

    Args:
        coef: The entropy coefficient. With a target, its initial value.
        when: Conditions that switch it on. Without any, it is always on.
        duration: Steps for which it stays on after a condition last fired. By default, for good.
        target: The entropy to hold, in nats per token.
        monitor: The logged entropy, for a target.
        max_coef: With a target, the upper bound of the coefficient.
        gain: With a target, the most that the coefficient's logarithm changes in a step.
    """

    kept = ("fired_at", "scale", "reported_scale", "entropies")

    def __init__(
        self,
        coef: float = 0.01,
        when: When = None,
        *,
        duration: int | None = None,
        target: float | None = None,
        monitor: str = "actor/entropy",
        max_coef: float = 1.0,
        gain: float = 0.3,
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_positive(coef=coef, duration=duration, target=target, max_coef=max_coef, gain=gain)
        if not self.conditions:
            warn_idle("without `when`", duration=duration)
        self.base_coef, self.duration, self.target, self.monitor = coef, duration, target, monitor
        self.max_coef, self.gain = max_coef, gain
        self.fired_at: int | None = None
        self.scale = self.reported_scale = 1.0
        self.entropies: list[tuple[int, float]] = []  # by step

    @property
    def coef(self) -> float:
        """The bonus now in force."""
        return self.base_coef * self.scale if self.fired_at is not None or not self.conditions else 0.0

    def required_metrics(self) -> list[str]:
        own = [] if self.target is None else [self.monitor]
        return own + super().required_metrics()

    def watched_metrics(self) -> list[str]:
        return [*super().watched_metrics(), self.monitor]

    def inherited(self) -> str | None:
        return f"an entropy bonus cut to {self.coef:.3g}" if self.target is None and self.scale < 1 else None

    def lift(self) -> None:
        self.scale = self.reported_scale = 1.0

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        undone = [entropy for at, entropy in self.entropies if at > step]
        self.entropies = [pair for pair in self.entropies if pair[0] <= step]
        if self.coef and self.target is None and undone and undone[-1] > CLIMB * undone[0]:
            cause = f"{self.monitor} went from {undone[0]:.3g} to {undone[-1]:.3g} in the steps that were undone"
            decision = Decision("adjust", cause, f"cut the entropy bonus to {self.coef * CUT:.3g}")
            self.carry_out(trainer, trainer.global_step, decision)
            self.scale *= CUT

    @property
    def _term_name(self) -> str:
        return "entropy" if self.name == "EntropyBonus" else self.name

    def logged_metrics(self) -> list[str]:
        return [f"actor/{self._term_name}_loss"]

    def attach(self, trainer: Any, module: Any) -> None:
        objective_of(module, self.name).add_term(self._term_name, self._term)

    def decide(self, reading: Reading) -> Decision | None:
        was_on = self.coef > 0
        if self.monitor in reading.values:
            self.entropies = [*self.entropies, (reading.step, reading.values[self.monitor])][-MEMORY:]
        if cause := self.fired(reading):
            self.fired_at = reading.step
            if not was_on:
                return Decision("adjust", cause, f"add an entropy bonus of {self.coef:.3g}")
        elif self.fired_at is not None and self.duration and reading.step >= self.fired_at + self.duration:
            self.fired_at = None
            return Decision("adjust", f"{self.duration} steps have been calm", "end the entropy bonus")
        return self._steer(reading.values.get(self.monitor, math.nan)) if was_on else None

    def _steer(self, entropy: float) -> Decision | None:
        if self.target is None or not math.isfinite(entropy):
            return None
        scale = self.scale / steer(entropy, self.target, self.gain)
        self.scale = min(max(scale, LEAST_SHARE), max(self.max_coef / self.base_coef, 1.0))
        if 0.5 < self.scale / self.reported_scale < 2:
            return None
        self.reported_scale = self.scale
        cause = f"{self.monitor} is {entropy:.3g} against a target of {self.target:g}"
        return Decision("adjust", cause, f"move the entropy bonus, by now to {self.coef:.3g}")

    def _term(self, tokens: Tokens) -> Tensor | None:
        if tokens.entropy is None:
            raise UsageError(f"{self.name} needs each token's entropy: call self.objective(..., entropy=...).")
        return -self.coef * tokens.entropy if self.coef else None
