import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lit_rlhf.algorithms.kl import k3_plus
from lit_rlhf.algorithms.kl_control import LeashRule
from lit_rlhf.algorithms.losses import Tokens
from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.callbacks.hooks.anchor import Anchor
from lit_rlhf.callbacks.hooks.host import objective_of
from lit_rlhf.conditions import Reading, When, parse_conditions
from lit_rlhf.conditions.metric_names import ADVANTAGE_STD, ANCHOR_KL, ENTROPY, KL, KL_WEIGHT, LENGTH
from lit_rlhf.errors import UsageError, require_between, require_positive, warn
from lit_rlhf.events import Baseline

SHORTEST = 0.2  # of the full length
LEAST_ENTROPY = 0.2  # nats; a model that starts surer than this must still have room to learn


@dataclass(frozen=True)
class _Anchoring(Decision):
    """Holds the policy to the live weights, which are those of step `value`; or lets go of them."""


class Leash(CoefficientCallback):
    """Once a condition has fired, limits the KL to the reference, however weak the run's own KL penalty is.

    A KL coefficient can be too weak by a factor of 100, which is more than retries can search, so it computes the
    missing penalty. Its KL budget is `drift` times the entropy that the run began with, taken as 0.2 at least; for
    distilgpt2 that is 0.47 nats per token. The weight that holds a KL of K nats per response is 1/√(2K). It scales that
    by the square of kl/ref over the budget, within 0.36 and 1.96, and subtracts the run's own kl/weight. The rest,
    times actor/advantage_std, is added to the loss as actor/leash_loss.

    The penalty goes in the loss, because under PPO a sudden rise in the reward's penalty acts as a length penalty until
    the critic has learnt it. Responses then shrink, and what is no longer sampled does not come back.

    A run with no reference is anchored to its own weights at the first alarm, and logs kl/anchor. An anchor ends after
    `hold_for` steps without a rollback, or with a new baseline, and an alarm that lasts then anchors the run anew. The
    anchor's weights are kept in memory or on disk, and cost one more forward pass in each iteration.

    Beside an `AdaptiveKL` whose target is above the budget, the controller lowers its coefficient and this makes up for
    it. In your own module it takes actor/entropy, response/length and actor/advantage_std for 1, and kl/weight for 0,
    unless you log them.

    Args:
        when: Conditions, any one of which switches it on for the rest of the run.
        shorten_when: Conditions that shrink the KL budget in each step in which one fires, down to a fifth.
        drift: The full KL budget, as a fraction of the entropy that the run began with.
        anchor_drift: The same fraction for the KL to an anchor, which has done part of the learning already.
        shorten: The factor on the budget in a step in which `shorten_when` fires.
        ease: The factor on it in any other step, up to the full budget.
        kl_floor: When it switches on, it raises the KL coefficient to this, which under PPO keeps responses from
            growing.
        after_rollbacks: It also anchors a run to its healthy weights once the run has been rolled back to them this
            many times.
        hold_for: Steps without a rollback after which it drops the anchor.
    """

    kept = (
        "length",
        "first_entropy",
        "rule",
        "spread",
        "coef",
        "cause",
        "worsened",
        "anchor",
        "anchored",
        "returns",
        "until",
        "has_reference",
    )
    needs_when = True
    needs_coefficient = False

    def __init__(
        self,
        when: When,
        shorten_when: When = None,
        *,
        drift: float = 0.11,
        anchor_drift: float = 0.012,
        shorten: float = 0.85,
        ease: float = 1.1,
        kl_floor: float = 0.02,
        after_rollbacks: int | None = None,
        hold_for: int = 50,
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_positive(
            drift=drift, anchor_drift=anchor_drift, shorten=shorten, after_rollbacks=after_rollbacks, hold_for=hold_for
        )
        require_between(0, 1, shorten=shorten)
        require_between(1, ease=ease)
        require_between(0, kl_floor=kl_floor)
        self._shortening = slice(len(self.conditions), None)
        self.conditions += parse_conditions(shorten_when)
        self.drift, self.shorten, self.ease, self.kl_floor = drift, shorten, ease, kl_floor
        self.length: float | None = None  # as a share of the full one, once it is on
        self.first_entropy: float | None = None
        self.rule, self.spread, self.coef = LeashRule(), 1.0, 0.0
        self.cause = self.worsened = ""  # they wait for a reading with a KL, which a validation's is not
        self.anchor_drift, self.after_rollbacks, self.hold_for = anchor_drift, after_rollbacks, hold_for
        self.anchor, self.anchored = Anchor(self.name), False
        self.returns: list[int] = []  # the step that each rollback went back to
        self.until: int | None = None  # when an anchor is lifted
        self.has_reference = self._can_anchor = False

    def watched_metrics(self) -> list[str]:
        return [*super().watched_metrics(), KL, ANCHOR_KL, ENTROPY, LENGTH, KL_WEIGHT, ADVANTAGE_STD]

    @property
    def _term_name(self) -> str:
        return "leash" if self.name == "Leash" else self.name

    def logged_metrics(self) -> list[str]:
        return [f"actor/{self._term_name}_loss"]

    def attach(self, trainer: Any, module: Any) -> None:
        super().attach(trainer, module)
        objective_of(module, self.name).add_term(self._term_name, self._term)
        self._can_anchor = hasattr(module, "swap_in_anchor")
        if self._can_anchor:
            self._move_anchor(trainer, trainer.global_step)

    def inherited(self) -> str | None:
        return "a leash on the policy" if self.length is not None else None

    def lift(self) -> None:
        super().lift()
        self._take_off()

    def decide(self, reading: Reading) -> Decision | None:
        reasons = [condition.update(reading) for condition in self.conditions]
        known = {name: value for name, value in reading.values.items() if math.isfinite(value)}
        self.cause = self.cause or next(filter(None, reasons), "")
        self.worsened = self.worsened or next(filter(None, reasons[self._shortening]), "")
        if self.until is not None and reading.step >= self.until:
            self._take_off()
            return _Anchoring("adjust", "the anchor to earlier weights has expired", "drop its KL penalty")
        self.has_reference |= KL in reading.values
        if ENTROPY in known or KL in known:
            self.first_entropy = self.first_entropy or max(known.get(ENTROPY, 1.0), LEAST_ENTROPY)
        drift = known.get(ANCHOR_KL if self.anchored else KL)
        if drift is not None:
            return self._pull(drift, known)
        if not self.cause or self.anchored or self.has_reference or reading.step == 0:
            return None
        if self._can_anchor:
            return self._anchor_at(reading.step, self.cause, reading.step) if ENTROPY in known else None
        warn(f"{self.name} cannot act, as the run logs no {KL}.")
        return None

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if isinstance(decision, _Anchoring):
            self._move_anchor(trainer, int(decision.value))
        elif self.coefficient.is_bound:
            self.coefficient.value = self.coefficient.scaled(floor=decision.value)

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        self.rule.forget()
        self.worsened = ""
        self.returns = [*self.returns, step][-(self.after_rollbacks or 1) :]
        is_repeated = self.returns.count(step) == self.after_rollbacks
        if self.anchored:
            self.until = trainer.global_step + self.hold_for
            self._move_anchor(trainer, step)
        elif is_repeated and self.length is None and self._can_anchor:
            cause = f"the run has gone back to step {step} {self.after_rollbacks} times"
            self.carry_out(trainer, trainer.global_step, self._anchor_at(step, cause, trainer.global_step))

    def on_new_baseline(self, baseline: Baseline) -> None:
        super().on_new_baseline(baseline)
        if self.anchored and baseline != "validation":  # there is something new to learn
            self.until = 0

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.anchor.lift(trainer)
        self._can_anchor = False

    def _pull(self, drift: float, known: dict[str, float]) -> Decision | None:
        self.rule.take_in(drift, known.get(LENGTH, 1.0))
        self.spread = known.get(ADVANTAGE_STD) or self.spread  # a batch with no signal says nothing of the next
        cause, worsened, self.cause, self.worsened = self.cause, self.worsened, "", ""
        if self.length is None and not cause:
            return None

        before = self.length
        self.length = min(max((before or 1.0) * (self.shorten if worsened else self.ease), SHORTEST), 1.0)
        own_weight = 0.0 if self.anchored else known.get(KL_WEIGHT, 0.0)
        self.coef = max(self.rule.weight(self._allowed) - own_weight, 0.0) * self.spread
        if before is None:
            remedy = f"keep {KL} near {self._allowed:.2g} or below"
            if self.kl_floor:
                remedy += f", with {self.coefficient.attribute} at {self.kl_floor:g} or more"
            return Decision("adjust", cause, remedy, self.kl_floor)
        if worsened and before == 1:
            return Decision(
                "adjust", worsened, f"allow less {ANCHOR_KL if self.anchored else KL} for as long as that lasts"
            )
        return None

    @property
    def _allowed(self) -> float:
        share = self.anchor_drift if self.anchored else self.drift
        return (self.length or 1.0) * share * (self.first_entropy or 1.0)

    def _anchor_at(self, step: int, cause: str, now: int) -> Decision:
        self.anchored, self.length, self.cause, self.until = True, 1.0, "", now + self.hold_for
        self.rule.forget()
        remedy = f"hold the policy within a KL of {self._allowed:.2g} of what it was at step {step}"
        return _Anchoring("adjust", cause, remedy, step)

    def _move_anchor(self, trainer: Any, step: int) -> None:
        if not self.anchored:
            self.anchor.lift(trainer)
            return
        try:
            self.anchor.drop(trainer, step)
        except UsageError as error:  # a run is not to end for lack of room for a remedy
            warn(f"{self.name} cannot hold the policy to earlier weights. {error}")
            self._take_off()
            self._can_anchor = False

    def _take_off(self) -> None:
        self.anchored, self.length, self.until, self.coef, self.returns = False, None, None, 0.0, []
        self.rule.forget()

    def _term(self, tokens: Tokens) -> Tensor | None:
        if not self.coef:
            return None
        held_to = tokens.anchor_logprobs if self.anchored else tokens.ref_logprobs
        if held_to is None:
            raise UsageError(
                f"{self.name} needs the reference's log-probs: call self.objective(..., ref_logprobs=...)."
            )
        return self.coef * k3_plus(tokens.logprobs, held_to)
