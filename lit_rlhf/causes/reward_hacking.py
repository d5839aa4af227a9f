"""Is the training reward being hacked? The responses are shown to validation's reward, for a second opinion."""

from collections.abc import Sequence
from dataclasses import dataclass

from lit_rlhf.causes.archive import Scored, prompts, responses
from lit_rlhf.causes.estimates import Estimate, average, finite, spread
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Lab

SIGMAS_TO_SUSPECT, SIGMAS = 1.5, 3.0
LEAST_LOSS = 0.3  # of the spread of validation's scores
TOP = 0.95  # the quantile from which a training score is a top one
LEAST_TOP = 10  # responses


@dataclass(frozen=True)
class _Opinions:
    """The two rewards' scores for the same responses. They may be on any scales."""

    training: list[float]
    validation: list[float]

    @classmethod
    def of(cls, lab: Lab, some: Sequence[Scored]) -> "_Opinions":
        samples = [scored.sample for scored in some]
        second = map(Scored, samples, lab.score(samples, as_validation=True))
        return cls(*([scored.merit for scored in side] for side in (some, second)))

    def worth(self, bar: float) -> list[float]:
        """What validation's reward gives those that reach this training score."""
        return [second for first, second in zip(self.training, self.validation, strict=True) if first >= bar]


def check_reward_hacking(lab: Lab) -> Explanation | None:
    opening, recent = lab.archive.opening, lab.archive.recent
    if not opening or not recent or not lab.has_second_opinion():
        return None
    then = _Opinions.of(lab, responses(opening))
    if not _parting(then, _Opinions.of(lab, responses(recent)), SIGMAS_TO_SUSPECT):
        return None
    # On the same prompts, or harder ones would pass for a hack.
    fresh = [scored for each in lab.sample(prompts(opening)) for scored in each.responses]
    if evidence := _parting(then, _Opinions.of(lab, fresh), SIGMAS):
        return Explanation("gamed grader", f"the training reward is being gamed: on the same prompts, {evidence}")
    return None


def _parting(then: _Opinions, now: _Opinions, sigmas: float) -> str | None:
    """Whether a top training score is worth less than it was, or all responses are while that score has risen."""

    def fall(before: list[float], after: list[float]) -> str | None:
        loss, least = Estimate.of(before) - Estimate.of(after), LEAST_LOSS * spread(then.validation + now.validation)
        if min(len(before), len(after)) < LEAST_TOP or not loss.exceeds(least, sigmas):
            return None
        return f"scored {average(before):.3g} by validation's reward at first, and now score {average(after):.3g}"

    # Only the top: a policy that learns the format first rightly earns many middling scores with wrong answers.
    ranked = sorted(finite(now.training))
    top = ranked[int(TOP * len(ranked))] if ranked else 0.0
    if change := fall(then.worth(top), now.worth(top)):
        return f"the responses that it likes best {change}"
    if average(now.training) > average(then.training) and (change := fall(then.validation, now.validation)):
        return f"it pays more for responses that {change}"
    return None
