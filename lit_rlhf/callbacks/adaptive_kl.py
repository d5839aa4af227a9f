import math
from dataclasses import dataclass
from typing import Any

from lit_rlhf.algorithms.kl_control import DampedRule, VerlRule
from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.conditions import Reading, When
from lit_rlhf.conditions.base import Window
from lit_rlhf.conditions.metric_names import RESPONSES
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive, warn_idle

REPORTED_MOVE = 4.0  # steering is an event each time that it has moved the coefficient by this factor


@dataclass(frozen=True)
class _Reset(Decision):
    """Sets the coefficient, where a plain decision multiplies it."""


class AdaptiveKL(CoefficientCallback):
    """Adaptive KL control: steers the KL coefficient so that the KL stays at a target.

    The default rule is a PID controller on the coefficient's logarithm. It raises the coefficient only once the KL is
    near the target or about to be, so it does not slow a cold start, and it lowers its own damping where the KL is
    noisy. verl's rule is about ten times slower to correct a coefficient that is far off.

    Only one controller, this or `KLSchedule`, owns the coefficient at a time. To hand it over, set `end` on one and
    `start` on the other. `ScaleKL`, `Leash` and `Rollback` may change it at any time. The coefficient survives a
    resume, unless you configure another.

    Args:
        target: The KL to hold, in the metric's unit, which for kl/ref is nats per token.
        monitor: The logged KL.
        rule: `damped`, or `verl` for verl's far slower rule.
        initial: The initial coefficient. By default, the module's.
        min_coef: Lower bound of the coefficient. A coefficient of 0 starts here.
        max_coef: Upper bound of the coefficient.
        gain: The damped rule's gain: the per cent by which the coefficient moves in a step, for each per cent that the
            KL is off target.
        damping: Its damping: the per cent by which the coefficient moves for each per cent that the KL's trend changes,
            near or above the target.
        horizon: verl's rule moves the coefficient by at most 20% in this many responses.
        responses: Responses in a step, for verl's rule. By default, the logged response/count.
        warmup: The fraction of the run, from `start`, in which the coefficient is 0.
        start: The fraction of the run at which it takes over the coefficient.
        end: The fraction of the run at which it releases the coefficient.
        lower_target_when: Conditions that each lower the target by `target_step`.
        target_step: How much the target is lowered each time.
        min_target: The target is never lowered below this. By default, a quarter of it.
    """

    kept = ("stage", "lowered", "unreported", "damped")

    def __init__(
        self,
        target: float = 0.1,
        monitor: str = "kl/ref",
        *,
        rule: str = "damped",
        initial: float | None = None,
        min_coef: float = 1e-4,
        max_coef: float = 10.0,
        gain: float = 0.08,
        damping: float = 2.5,
        horizon: float = 10_000,
        responses: int | None = None,
        warmup: float = 0.0,
        start: float = 0.0,
        end: float = 1.0,
        lower_target_when: When = None,
        target_step: float = 0.005,
        min_target: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(when=lower_target_when, **options)
        require_choice("rule", rule, ("damped", "verl"))
        require_positive(target=target, initial=initial, min_coef=min_coef, gain=gain, horizon=horizon)
        require_positive(responses=responses, target_step=target_step, min_target=min_target)
        require_between(min_coef, max_coef=max_coef)
        require_between(0, damping=damping, warmup=warmup)
        steers_from = round(start + warmup, 12)  # or 0.2 + 0.4 would lie past 0.6, and cost a step
        if start < end <= steers_from:
            raise UsageError(f"{self.name}'s warmup is a share of the run, below {end - start:g}; not {warmup}.")
        if not self.conditions:
            warn_idle("without lower_target_when", min_target=min_target)
        self.first_target, self.monitor, self.initial = target, monitor, initial
        self.min_coef, self.max_coef = min_coef, max_coef
        self.damped, self.verl = DampedRule(gain, damping), VerlRule(horizon) if rule == "verl" else None
        self.responses, self.target_step, self.min_target = responses, target_step, min_target or target / 4
        self.owns, self.steers = Window(start, end), Window(steers_from, end)
        self.stage = "waiting"
        self.lowered = 0  # times that the target was lowered
        self.unreported = 1.0  # the factor applied since the last event

    @property
    def target(self) -> float:
        return max(self.first_target - self.lowered * self.target_step, min(self.min_target, self.first_target))

    def required_metrics(self) -> list[str]:
        counts = [RESPONSES] if self.verl and self.responses is None else []
        return [self.monitor, *counts, *super().required_metrics()]

    def windows(self) -> list[Window]:
        return [self.owns, self.steers, *super().windows()]

    def plan(self, progress: float) -> Decision | None:
        stage = "steering" if progress in self.steers else "warming" if progress in self.owns else "waiting"
        before, self.stage = self.stage, stage
        attribute = self.coefficient.attribute
        if stage == before or stage == "waiting":
            return None
        if stage == "warming":
            return _Reset("adjust", "the warm-up begins", f"set {attribute} to 0")
        initial = self.initial
        if initial is None and before == "warming":  # a factor never leaves 0, so a warm-up must hand over a value
            initial = self.coefficient.configured or self.min_coef
        remedy = f"hold {self.monitor} at {self.target:g}"
        if initial is None:
            return Decision("adjust", "steering begins", f"{remedy} with {attribute}", 1.0, kl_target=self._kl_target)
        remedy = f"set {attribute} to {initial:g} and {remedy}"
        return _Reset("adjust", "steering begins", remedy, initial, kl_target=self._kl_target)

    @property
    def _kl_target(self) -> float | None:
        return float(f"{self.target:g}") if self.monitor == "kl/ref" else None

    def decide(self, reading: Reading) -> Decision | None:
        cause, kl = self.fired(reading), reading.values.get(self.monitor, math.nan)
        if self.stage != "steering":
            return None
        before = self.target
        self.lowered += cause is not None
        factor = self._factor(kl, reading) if math.isfinite(kl) else 1.0
        if cause and self.target < before:
            return Decision("adjust", cause, f"lower the target to {self.target:g}", factor, kl_target=self._kl_target)

        self.unreported *= 1.0 if self._is_pinned(factor) else factor
        if 1 / REPORTED_MOVE < self.unreported < REPORTED_MOVE:
            return Decision(None, value=factor) if factor != 1 else None
        moved, self.unreported = self.unreported, 1.0
        cause = f"{self.monitor} is {kl:.3g} against a target of {self.target:g}"
        return Decision(
            "adjust", cause, f"move {self.coefficient.attribute}, by now by a factor of {moved:.2g}", factor
        )

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if isinstance(decision, _Reset):
            self.coefficient.value = decision.value
        else:
            # One that starts below the floor is not lifted to it, unless it is 0.
            floor = min(self.min_coef, self.coefficient.value) or self.min_coef
            self.coefficient.value = self.coefficient.scaled(decision.value, floor, self.max_coef)

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        self.damped.forget()

    def _factor(self, kl: float, reading: Reading) -> float:
        if self.verl is None:
            return self.damped.factor(kl, self.target)
        return self.verl.factor(kl, self.target, self.responses or reading.values.get(RESPONSES, 0))

    def _is_pinned(self, factor: float) -> bool:
        """Whether a bound stops this move, which is then not worth reporting."""
        if not self.coefficient.is_bound:
            return False
        return self.coefficient.value <= self.min_coef if factor < 1 else self.coefficient.value >= self.max_coef
