import math
from statistics import median
from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback, announce_baseline
from lit_rlhf.conditions import Reading
from lit_rlhf.conditions.metric_names import DROPPED, ENGINE_KL, ENGINE_LIMIT, MAX_STALENESS
from lit_rlhf.errors import require_between, require_positive
from lit_rlhf.protocols import CorrectsSampler, SamplesAhead

READINGS = 5  # whose median is the usual gap
TO_TIGHTEN, TO_LOWER = 2, 3  # iterations in a row; the third that is past the module's own limit ends the run


class SamplerGuard(StabilityCallback):
    """Tightens the rollout correction when sampler and trainer disagree, and lowers the staleness if the gap grows.

    Two batches in a row above `tighten_above` tighten the correction. Three stale batches in a row past `lower_above`
    or `max_dropped` set `data.max_staleness` to half of their staleness. A step is calm if it is under a quarter of
    both.

    A token's own importance weight leaves a bias, because its context and its reward come from the sampler too. The
    product over a response has none, but its variance grows with the length. The tight correction takes that product
    for responses of up to 16 tokens. In a longer one, it multiplies a token's weight by the 15th power of the others'
    geometric mean. The cap becomes 5, and a KL penalty in the loss is weighted too. Every batch also gets the default
    geometric rejection, with its lower bound moved by the usual gap. Your own bounds, `importance_level: sequence` and
    `max_engine_kl` stay as they are. This has not been tried on long responses.

    If fresh batches jump from under `tighten_above` to over `lower_above`, the sampler itself has changed, so the other
    callbacks get a new baseline. A sampler that misses its weight updates has a gap that keeps growing, so it still
    ends the run, only later. The guard is idle where no kl/engine_limit is logged, as in your own module or another
    trainer's log.

    Args:
        tighten_above: The kl/engine from which the correction is tight, for the rest of the run.
        growth: The run may then go on until kl/engine is this many times what it was.
        max_gap: Upper bound of that allowance, in nats per token.
        lower_above: The kl/engine of stale batches at which `max_staleness` is halved.
        max_dropped: It is also halved if the correction drops a larger fraction of their tokens.
        recover_after: Calm steps after which it is raised by 1, up to your own; twice as many after each relapse. Null
            for never.
    """

    kept = ("gaps", "tolerated", "staleness", "first_staleness", "strained", "calm", "relapses", "has_raised")

    def __init__(
        self,
        tighten_above: float = 0.005,
        *,
        growth: float = 5.0,
        max_gap: float = 2.0,
        lower_above: float = 0.05,
        max_dropped: float = 0.2,
        recover_after: int | None = 20,
        **options: Any,
    ) -> None:
        super().__init__(when=None, **options)
        require_positive(tighten_above=tighten_above, max_gap=max_gap, lower_above=lower_above)
        require_positive(recover_after=recover_after)
        require_between(1, growth=growth)
        require_between(0, 1, max_dropped=max_dropped)
        self.tighten_above, self.growth, self.max_gap = tighten_above, growth, max_gap
        self.lower_above, self.max_dropped, self.recover_after = lower_above, max_dropped, recover_after
        self.gaps: list[float] = []  # the last few
        self.lift()

    def lift(self) -> None:
        self.tolerated = 0.0  # the gap up to which the run goes on; 0 until the correction is tight
        self.staleness: int | None = None  # what it holds `max_staleness` to
        self.first_staleness = self.strained = self.calm = self.relapses = 0
        self.has_raised = False

    def watched_metrics(self) -> list[str]:
        return [ENGINE_KL, ENGINE_LIMIT, MAX_STALENESS, DROPPED]

    def inherited(self) -> str | None:
        remedies = ["a tight correction for the sampler"] * bool(self.tolerated)
        remedies += [f"max_staleness at {self.staleness} or less"] * (self.staleness is not None)
        return " and ".join(remedies) or None

    def attach(self, trainer: Any, module: Any) -> None:
        self._configured = trainer.datamodule.max_staleness if isinstance(trainer.datamodule, SamplesAhead) else 0
        self._steer(trainer, module)

    def decide(self, reading: Reading) -> Decision | None:
        gap = reading.values.get(ENGINE_KL, math.nan)
        if ENGINE_LIMIT not in reading.values or not math.isfinite(gap):
            return None
        self.gaps = [*self.gaps, gap][-READINGS:]
        lag, dropped = reading.values.get(MAX_STALENESS, 0.0), reading.values.get(DROPPED, 0.0)
        routine = Decision(None) if self.tolerated else None  # the bounds follow the usual gap
        return self._tighten(is_fresh=lag == 0) or self._judge_staleness(gap, lag, dropped) or routine

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        self._steer(trainer, module)
        if decision.new_baseline:
            announce_baseline(trainer, decision.new_baseline)

    def _tighten(self, is_fresh: bool) -> Decision | None:
        earlier, recent = self.gaps[:-TO_TIGHTEN], self.gaps[-TO_TIGHTEN:]
        if self.tolerated or len(recent) < TO_TIGHTEN or not self.tighten_above < min(recent) < self.max_gap:
            return None
        self.gaps, self.tolerated = recent, min(self.growth * max(recent), self.max_gap)
        cause = f"the sampler differs from the trainer: {ENGINE_KL} is {recent[-1]:.2g}, above {self.tighten_above:g}"
        remedy = f"tighten the correction, which is trusted up to {self.tolerated:.2g}"
        # A sampler that changes at a stroke changes the scores too. A gap that creeps up may be a collapse.
        if is_fresh and earlier and max(earlier) <= self.tighten_above and min(recent) > self.lower_above:
            return Decision("adjust", cause, f"judge by a new baseline, and {remedy}", new_baseline="all")
        return Decision("adjust", cause, remedy)

    def _judge_staleness(self, gap: float, lag: float, dropped: float) -> Decision | None:
        if not math.isfinite(lag) or (self.staleness is not None and lag > self.staleness):
            return None  # sampled before the last cut
        is_strained = lag > 0 and (gap > self.lower_above or dropped > self.max_dropped)
        is_calm = gap < self.lower_above / 4 and dropped < self.max_dropped / 4
        self.strained, self.calm = (self.strained + 1) * is_strained, (self.calm + 1) * is_calm
        if self.strained >= TO_LOWER:
            self.first_staleness = max(self.first_staleness, int(lag))
            self.staleness, self.strained, self.relapses = int(lag) // 2, 0, self.relapses + self.has_raised
            self.has_raised = False
            cause = f"at a staleness of {lag:g}, {ENGINE_KL} is {gap:.2g} and {dropped:.0%} of the tokens are dropped"
            return Decision("adjust", cause, f"lower max_staleness to {self.staleness}")
        if self.staleness is None or not self.recover_after or self.calm < self.recover_after * 2**self.relapses:
            return None
        cause, raised = f"the sampler has kept close to the trainer for {self.calm} steps", self.staleness + 1
        self.staleness, self.calm, self.has_raised = raised if raised < self.first_staleness else None, 0, True
        return Decision("adjust", cause, f"raise max_staleness {'again' if self.staleness is None else f'to {raised}'}")

    def _steer(self, trainer: Any, module: Any) -> None:
        if self.tolerated and isinstance(module, CorrectsSampler):
            module.tighten_correction(median(self.gaps), self.tolerated)
        if self.first_staleness and isinstance(trainer.datamodule, SamplesAhead):
            limit = self._configured if self.staleness is None else self.staleness
            trainer.datamodule.max_staleness = min(limit, self._configured)
