"""Why a run learns nothing, where its metrics show a reason."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lit_rlhf.conditions.base import MEMORY, Condition, Reading, mean
from lit_rlhf.conditions.metric_names import (
    FLAT_GROUPS,
    GRAD_NORM,
    KL,
    LENGTH,
    RATE,
    SCORE,
    SCORE_STD,
    STEP_KL,
    TRUNCATED,
    UNANSWERED,
)
from lit_rlhf.conditions.trends import rises

KEPT = (UNANSWERED, TRUNCATED, FLAT_GROUPS, SCORE_STD, GRAD_NORM, STEP_KL, KL, LENGTH, RATE)
RECENT = 8  # readings
NEARLY_ALL = 0.9
# Nats for a whole response. Runs that learn move by 1e-3 to 1 in a step, on small models and on large ones.
TINY_STEP, USUAL_STEP = 1e-4, 1e-2
TINY_DRIFT, LONG_WAIT = 0.002, 100  # kl/ref after this many readings; it shows what bf16's noise hides in one step


@dataclass(frozen=True)
class NoLearningCause:
    name: str
    evidence: str
    remedy: str  # backticks mark what to type


class NoLearning(Condition):
    """The run cannot learn: its responses are truncated or unparsed, its groups have equal rewards, or it hardly moves.

    It fires if, in 8 iterations, nine tenths of the responses are truncated or have no answer that the grader can read,
    or nine tenths of the groups have equal rewards, or a whole response moves by under 0.0001 nats in a step. It
    reports each of these once, with what to change.

    Args:
        metric: The training score.
        optional: Whether the metric may be absent from the run.
    """

    means_harm = False

    def __init__(self, metric: str = SCORE, *, optional: bool = True, **options: Any) -> None:
        super().__init__(metric, optional=optional, **options)
        self.told: list[str] = []
        self.reword: Callable[[str], str] = str  # puts a remedy into the options of another trainer

    @property
    def companions(self) -> tuple[str, ...]:
        return KEPT

    def remember(self, reading: Reading) -> bool:
        if not math.isfinite(reading.values.get(self.metric, math.nan)) or not super().remember(reading):
            return False
        self.history[-1] |= {name: reading.values[name] for name in KEPT if name in reading.values}
        return True

    def update(self, reading: Reading) -> str | None:
        reason = super().update(reading)
        if reason is None or (cause := self.find_cause()) is None or cause.name in self.told:
            return None
        self.told.append(cause.name)
        return reason

    def breach(self) -> str | None:
        if (cause := self.find_cause()) is None:
            return None
        return f"{cause.evidence}. {self.reword(cause.remedy).replace('`', '')}".rstrip(". ")

    def find_cause(self, least_readings: int = RECENT) -> NoLearningCause | None:
        """The first cause comes first: a cut-off response has no answer, and groups without one are flat."""
        if len(self.history) < least_readings:
            return None
        unanswered, cut, flat = map(self._recent, (UNANSWERED, TRUNCATED, FLAT_GROUPS))
        has_no_signal = flat >= NEARLY_ALL or self._recent(SCORE_STD) == 0 or self._recent(GRAD_NORM) == 0
        if not has_no_signal and not unanswered >= NEARLY_ALL:
            return self._low_rate()
        if cut >= NEARLY_ALL:
            evidence = f"{cut:.0%} of the responses are cut off, which leaves nothing to learn from"
            return NoLearningCause("cut off", evidence, "Raise `--data.max_new_tokens`.")
        if unanswered >= NEARLY_ALL:
            return NoLearningCause(
                "no answer",
                f"the grader found no answer in {unanswered:.0%} of the responses",
                "Ask for the answer in the form that the grader reads, as with `--data.system_prompt`, "
                "and try it on a few responses with `lit-rlhf score`.",
            )
        if rises(self.values()):  # the task is solved
            return None
        alike = f"in {flat:.0%} of the groups all responses" if flat >= NEARLY_ALL else "all responses to a prompt"
        return NoLearningCause(
            "flat",
            f"{alike} score alike, which teaches nothing",
            "Try the reward on a few responses with `lit-rlhf score`. If it is right, use prompts that the policy "
            "solves now and then, a reward with partial credit, or a higher `--data.samples_per_prompt`.",
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"told": list(self.told)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.told = state["told"]

    def _low_rate(self) -> NoLearningCause | None:
        if len(self.history) == MEMORY:  # the start is forgotten
            return None
        rates = self.values(RECENT, RATE)
        if rates and rates[-1] != rates[0]:  # a warm-up, or a decay, is meant to be slow
            return None
        # Over the whole run so far, as a policy that has learnt its task moves little at any rate.
        step_kl = mean([abs(value) for value in self.values(key=STEP_KL)] or [math.nan])
        step = step_kl * self._recent(LENGTH)
        if 0 < step < TINY_STEP and not self._recent(KL) > 10 * TINY_DRIFT:
            factor = min(math.sqrt(USUAL_STEP / step), 30)
            evidence = f"the learning rate is far too low: {STEP_KL} is only {step_kl:.2g}"
        elif len(self.history) >= LONG_WAIT and self._recent(KL) < TINY_DRIFT and not rises(self.values()):
            factor, evidence = 10, f"the learning rate is far too low: {KL} is still under {TINY_DRIFT}"
        else:
            return None
        flag = f"Try `--model.actor_lr {rates[-1] * factor:.1e}`" if rates else "Raise `--model.actor_lr`"
        return NoLearningCause(
            "low rate", evidence, f"{flag}. Or let `--config callbacks/autopilot.yaml` find the rate."
        )

    def _recent(self, name: str) -> float:
        """NaN where it is not logged, so that every comparison is false."""
        return mean([abs(value) for value in self.values(RECENT, name)] or [math.nan])
