import math
from typing import Any

from torch import Tensor

from lit_rlhf.algorithms.kl import k3_plus
from lit_rlhf.algorithms.kl_control import LeashRule
from lit_rlhf.algorithms.losses import Tokens
from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.callbacks.seams.host import objective_of
from lit_rlhf.conditions import Reading, When, parse_conditions
from lit_rlhf.conditions.metric_names import ADVANTAGE_STD, ENTROPY, KL, KL_WEIGHT, LENGTH
from lit_rlhf.errors import UsageError, require_between, require_positive, warn

SHORTEST = 0.2  # of the full length
LEAST_ENTROPY = 0.2  # nats; a model that starts surer than this must still have room to learn


class Leash(CoefficientCallback):
    """Once a condition has fired, keeps the policy near the reference, however weak its KL penalty was.

    It adds to the loss whatever penalty the run's own falls short by. Not to the reward, where a sudden
    rise acts as a penalty on length until the critic has learnt it. With no kl/ref it does nothing.

    Args:
        when: Conditions, any one of which puts it on for the rest of the run.
        shorten_when: Conditions that shorten it in each step in which one fires, to a fifth at most.
        drift: Its full length: the kl/ref that it allows, as a share of the entropy that the run began with.
        shorten: What such a step multiplies its length by.
        ease: What any other step multiplies it by, up to the full length.
        kl_floor: As it goes on, it lifts the KL coefficient to this, which under PPO keeps responses from growing.
    """

    kept = ("length", "first_entropy", "rule", "spread", "coef", "cause", "worsened")
    needs_when = True
    needs_coefficient = False

    def __init__(
        self,
        when: When,
        shorten_when: When = None,
        *,
        drift: float = 0.11,
        shorten: float = 0.85,
        ease: float = 1.1,
        kl_floor: float = 0.02,
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_positive(drift=drift, shorten=shorten)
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

    def watched_metrics(self) -> list[str]:
        return [*super().watched_metrics(), KL, ENTROPY, LENGTH, KL_WEIGHT, ADVANTAGE_STD]

    def attach(self, trainer: Any, module: Any) -> None:
        super().attach(trainer, module)
        objective_of(module, self.name).add_term("leash" if self.name == "Leash" else self.name, self._term)

    def decide(self, reading: Reading) -> Decision | None:
        reasons = [condition.update(reading) for condition in self.conditions]
        known = {name: value for name, value in reading.values.items() if math.isfinite(value)}
        self.cause = self.cause or next(filter(None, reasons), "")
        self.worsened = self.worsened or next(filter(None, reasons[self._shortening]), "")
        if KL not in known:
            if self.cause and self.first_entropy is None and reading.step > 0:
                warn(f"{self.name} cannot act, as the run logs no {KL}.")
            return None
        self.first_entropy = self.first_entropy or max(known.get(ENTROPY, 1.0), LEAST_ENTROPY)
        self.rule.take_in(known[KL], known.get(LENGTH, 1.0))
        self.spread = known.get(ADVANTAGE_STD) or self.spread  # a batch with no signal says nothing of the next
        cause, worsened, self.cause, self.worsened = self.cause, self.worsened, "", ""
        if self.length is None and not cause:
            return None

        before = self.length
        self.length = min(max((before or 1.0) * (self.shorten if worsened else self.ease), SHORTEST), 1.0)
        allowed = self.length * self.drift * self.first_entropy
        self.coef = max(self.rule.weight(allowed) - known.get(KL_WEIGHT, 0.0), 0.0) * self.spread
        if before is None:
            remedy = f"keep {KL} near {allowed:.2g} or below"
            if self.kl_floor:
                remedy += f", with {self.coefficient.attribute} at {self.kl_floor:g} or more"
            return Decision("adjust", cause, remedy, self.kl_floor)
        if worsened and before == 1:
            return Decision("adjust", worsened, f"allow less {KL} for as long as that lasts")
        return None

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if self.coefficient.is_bound:
            self.coefficient.value = self.coefficient.scaled(floor=decision.value)

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        self.rule.forget()
        self.worsened = ""

    def _term(self, tokens: Tokens) -> Tensor | None:
        if not self.coef:
            return None
        if tokens.ref_logprobs is None:
            raise UsageError(
                f"{self.name} needs the reference's log-probs: call self.objective(..., ref_logprobs=...)."
            )
        return self.coef * k3_plus(tokens.logprobs, tokens.ref_logprobs)
