import math
from dataclasses import replace
from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.learning_rate import cut_learning_rate, describe_cut
from lit_rlhf.conditions import Reading
from lit_rlhf.conditions.base import mean
from lit_rlhf.conditions.metric_names import FLAT_GROUPS, KL_NOISE, LENGTH, RATE, STEP_KL
from lit_rlhf.errors import require_between, require_positive

BAND = 3.0  # the step KL may lie this many times below or above the target
FAR = 20.0  # from this many times off, fewer steps are evidence enough
STEPS, STEPS_IF_FAR = 5, 2
MOST_RAISE, MOST_CUT = 4.0, 0.25  # in one move
MOSTLY_FLAT = 0.6  # the step of a batch with so many flat groups is small at any rate


class AdaptiveLR(StabilityCallback):
    """Steers the policy's learning rate, up as well as down, so that kl/step stays within a factor of 3 of a target.

    It judges five steps at a time, or two if they are 20 times off, and moves by a factor of 4 at most. It raises the
    rate only until kl/step is on target, since a policy that has learnt its task moves little at any rate. It cuts
    whenever the steps are too large, after it has subtracted twice kl/noise. It ignores batches in which most groups
    have equal rewards.

    Its factor multiplies the scheduled rate: it waits for a warm-up to end, and does not undo a decay. The default
    targets were chosen on small models.

    Args:
        target: The kl/step to hold, in nats per token.
        response_target: Upper bound of that target for a whole response, in nats, since long responses move by many
            small steps.
        monitor: The logged KL of one step's updates.
        min_factor: Lower bound of its factor on the scheduled rate.
        max_factor: Upper bound of that factor.
    """

    kept = ("scale", "is_searching", "step_kls", "peak_rate")
    needs_tensors = True

    def __init__(
        self,
        target: float = 0.001,
        *,
        response_target: float = 0.2,
        monitor: str = STEP_KL,
        min_factor: float = 0.01,
        max_factor: float = 100.0,
        **options: Any,
    ) -> None:
        super().__init__(when=None, **options)
        require_positive(target=target, response_target=response_target, min_factor=min_factor)
        require_between(0, 1, min_factor=min_factor)
        require_between(1, max_factor=max_factor)
        self.target, self.response_target, self.monitor = target, response_target, monitor
        self.min_factor, self.max_factor = min_factor, max_factor
        self.scale, self.is_searching = 1.0, True
        self.step_kls: list[float] = []  # since the last move, as they would be at the schedule's peak
        self.peak_rate = self._last_step_kl = 0.0

    def required_metrics(self) -> list[str]:
        return [self.monitor]

    def watched_metrics(self) -> list[str]:
        return [self.monitor, LENGTH, FLAT_GROUPS, KL_NOISE]

    def attach(self, trainer: Any, module: Any) -> None:
        cut_learning_rate(trainer, lambda: self.scale, policy_only=True)

    def inherited(self) -> str | None:
        return describe_cut(self.scale)

    def lift(self) -> None:
        self.scale, self.is_searching, self.step_kls, self.peak_rate = 1.0, True, [], 0.0

    def read(self, trainer: Any, step: int) -> Reading:
        """Outside its step, an optimizer shows the scheduled rate."""
        reading = super().read(trainer, step)
        if not trainer.optimizers:
            return reading
        return replace(reading, values={**reading.values, RATE: float(trainer.optimizers[0].param_groups[0]["lr"])})

    def decide(self, reading: Reading) -> Decision | None:
        values = reading.values
        step_kl, rate = abs(values.get(self.monitor, 0.0)), values.get(RATE, 1.0)
        if not (0 < step_kl < math.inf and rate > 0):
            return None
        self._last_step_kl = step_kl
        is_warming, self.peak_rate = rate > self.peak_rate > 0, max(self.peak_rate, rate)
        if is_warming:
            self.step_kls = []
        if is_warming or values.get(FLAT_GROUPS, 0.0) > MOSTLY_FLAT:
            return None
        self.step_kls = [*self.step_kls, step_kl * (self.peak_rate / rate) ** 2][-STEPS:]  # it goes by the square

        target = min(self.target, self.response_target / max(values.get(LENGTH, 1.0), 1.0))
        usual, factor = self._move(target, values.get(KL_NOISE, 0.0))
        scale = min(max(self.scale * factor, self.min_factor), self.max_factor)
        if scale == self.scale:
            return None
        verb, self.scale, self.step_kls = "raise" if scale > self.scale else "cut", scale, []
        cause = f"{self.monitor} is {usual:.2g} against a target of {target:.2g}"
        return Decision("adjust", cause, f"{verb} the learning rate to {scale:.3g} of its schedule")

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        # After far too large a step, the cuts of several callbacks may add up to too much.
        self.is_searching, self.step_kls = self._last_step_kl > FAR * self.target, []

    def _move(self, target: float, noise: float) -> tuple[float, float]:
        """The step KL that it goes by, and the factor on the rate. Half precision's noise excuses, but never urges."""
        if len(self.step_kls) < STEPS_IF_FAR:
            return 0.0, 1.0
        off = BAND if len(self.step_kls) == STEPS else FAR
        # One large step is enough to forbid a raise, and too little to call for a cut.
        high, low = mean(self.step_kls), sorted(self.step_kls)[(len(self.step_kls) - 1) // 2] - 2 * noise
        if high * off < target and self.is_searching:
            return high, min(math.sqrt(target / high), MOST_RAISE)
        limit = target if self.scale > 1 else self.target  # the user's own rate gets the benefit of the doubt
        if low > off * limit:
            return low, max(math.sqrt(limit / low), MOST_CUT)
        self.is_searching &= len(self.step_kls) < STEPS
        return 0.0, 1.0
