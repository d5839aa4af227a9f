import math
from dataclasses import replace
from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.learning_rate import cut_learning_rate, describe_cut
from lit_rlhf.conditions import Reading, When
from lit_rlhf.conditions.base import mean
from lit_rlhf.conditions.metric_names import KL_NOISE, STEP_KL
from lit_rlhf.errors import require_between, require_positive
from lit_rlhf.events import Baseline

STANDSTILL = 1e-9
NOISE_MARGIN = 2.0  # times kl/noise


class LRBackoff(StabilityCallback):
    """Cuts the learning rate when a condition fires, and restores it step by step once the run is calm.

    The cut multiplies the scheduled rate. kl/step grows with the square of the rate, so with `aim` one cut goes as deep
    as it needs to. Cuts are also undone after a rollback that repairs the reward.

    In half precision two forward passes over the same weights differ, which gives kl/step a floor that no cut lowers.
    So it subtracts twice kl/noise before it cuts.

    Args:
        when: Conditions, any one of which triggers it.
        factor: What each cut multiplies the rate by.
        floor: Lower bound of its factor on the scheduled rate.
        recover_after: Calm steps after which one cut is undone; null for never.
        aim: The kl/step that a cut aims at, if `factor` is too little to reach it. A cut deeper than `factor` squared,
            in the first `recover_after` steps, stays: the rate was simply too high.
        recover_below: A cut is undone only if the mean kl/step of those calm steps is below this.
        policy_only: Cut only the first optimizer's rate, as a critic would learn too slowly to be of use.
    """

    kept = ("scale", "calm_since", "step_kls", "ceiling", "is_forgiven")
    needs_when = needs_tensors = True

    def __init__(
        self,
        when: When,
        factor: float = 0.5,
        *,
        floor: float = 0.01,
        recover_after: int | None = 20,
        aim: float | None = None,
        recover_below: float | None = None,
        policy_only: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_positive(factor=factor, floor=floor, recover_after=recover_after, aim=aim, recover_below=recover_below)
        require_between(0, 1, factor=factor, floor=floor)
        self.factor, self.floor, self.aim, self.policy_only = factor, floor, aim, policy_only
        self.recover_after, self.recover_below = recover_after, recover_below
        self.scale, self.calm_since = 1.0, 0
        self.ceiling = 1.0  # the share of the scheduled rate that it may give back
        self.step_kls: list[float] = []  # the last few
        self.is_forgiven = self._has_gone_back = False

    def required_metrics(self) -> list[str]:
        own = [STEP_KL] if self.aim or self.recover_below else []
        return own + super().required_metrics()

    def watched_metrics(self) -> list[str]:
        return [*super().watched_metrics(), KL_NOISE]

    def inherited(self) -> str | None:
        return describe_cut(self.scale)

    def lift(self) -> None:
        self.scale = self.ceiling = 1.0

    def attach(self, trainer: Any, module: Any) -> None:
        cut_learning_rate(trainer, lambda: self.scale, self.policy_only)

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        self._has_gone_back = True

    def on_new_baseline(self, baseline: Baseline) -> None:
        super().on_new_baseline(baseline)
        self.is_forgiven = self._has_gone_back and self.scale < self.ceiling

    def decide(self, reading: Reading) -> Decision | None:
        self._has_gone_back = False
        if self.is_forgiven:
            self.scale, self.is_forgiven = self.ceiling, False
            cause = "the large steps were undone, and the reward that drew them is gone"
            return Decision("adjust", cause, f"raise the learning rate to {self.scale:.3g} of its schedule")
        return self._steer(reading)

    def _steer(self, reading: Reading) -> Decision | None:
        measured = step_kl = reading.values.get(STEP_KL, math.nan)
        if reading.values.get(KL_NOISE):  # no cut would lower this part of it
            step_kl = max(measured - NOISE_MARGIN * reading.values[KL_NOISE], 0.0)
            reading = replace(reading, values={**reading.values, STEP_KL: step_kl})
        cause = self.fired(reading)
        if self.recover_below and abs(measured) < STANDSTILL:
            self.calm_since += 1  # with no update, the rate has not been tried
        elif math.isfinite(step_kl):
            self.step_kls = [*self.step_kls, step_kl][-(self.recover_after or 1) :]
        if any(condition.breaches for condition in self.conditions):
            self.calm_since = reading.step
        if cause and self.scale > self.floor:
            cut = self._cut()
            self.scale = max(self.scale * cut, self.floor)
            if cut < self.factor**2 and reading.step <= (self.recover_after or 0):
                self.ceiling = self.scale
            return Decision("adjust", cause, f"cut the learning rate to {self.scale:.3g} of its schedule")
        is_calm = self.recover_after and reading.step >= self.calm_since + self.recover_after
        if self.scale < self.ceiling and is_calm and self._has_room():
            self.scale, self.calm_since = min(self.scale / self.factor, self.ceiling), reading.step
            remedy = f"raise the learning rate to {self.scale:.3g} of its schedule"
            return Decision("adjust", f"{self.recover_after} steps have been calm", remedy)
        return None

    def _cut(self) -> float:
        """The step KL grows with the square of the rate."""
        if self.aim is None or not self.step_kls:
            return self.factor
        return min(self.factor, math.sqrt(self.aim / max(self.step_kls[-1], self.aim)))

    def _has_room(self) -> bool:
        return self.recover_below is None or mean(self.step_kls or [0.0]) < self.recover_below
