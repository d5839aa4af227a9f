"""Finds an alarm's cause by experiment: the live and the healthy weights answer the same prompts, old and new.

The DataModule keeps 32 scored responses from each of 12 batches: the first four, the best four in a row, and the last
four. They are saved in checkpoints. There are three experiments:

- Stored responses are scored again, which costs up to 128 scores, or twice that if they look random. This runs on an
  alarm, on a resume, and before the update of a batch whose scores jump, are missing or are extreme.
- Training responses are shown to `data.val_rewards`, which costs up to 256 scores, and one sampling if the two rewards
  disagree. This runs on an alarm and after each validation, but never if validation's reward is a model or a judge.
- The current and the healthy weights each write about 256 responses to the same prompts, old and new, with the same
  seeds. This runs on an alarm, when the reward has changed, and after the last step if that looks doubtful.

An exception in a reward only spoils the experiment. A reward that follows a schedule, or that ranks a response against
its batch, scores stored responses differently, so it gets a new baseline now and then, once the policy has been
cleared.

An event's `cause` is one of these:

- `policy`: it scores less than the healthy weights on the same prompts, or an early sign fired and neither reward nor
  prompts have changed.
- `penalty`: as above, and a penalty or a bonus pays back more than half of what the task lost. With `mend_reward`, that
  reward's weight is cut until it pays back a quarter, and the learning rate stays.
- `gamed grader`: on the same prompts, the responses that the training reward likes are worth less to validation's
  reward than at first. With `mend_reward`, training goes on with validation's reward, and the hacked one is only
  logged.
- `prompts`: the same weights score differently on earlier and later prompts, or differ there in length or entropy.
- `reward changed` or `validation changed`: stored responses score differently, but the scores still mean something.
- `reward broken`: stored responses get no scores, all the same one, random ones, or their order reversed.
- `environment`: in a run with tools, the healthy weights fail too on prompts that they used to solve.
- `chance`: the experiments found nothing.
- `unknown`: there were only metrics. The policy is blamed, unless the score fell in one step while entropy, length and
  KL stayed within 10% and no step was large. That gives a warning and a new baseline.

A penalty or a bonus is a length penalty, a reward marked `is_shaping`, or one that only took points off in the first
batch. Beside a grader, so is a format pattern or a function that reads only the prompt and the response, unless it
weighs more than the grader. All other rewards make up task/score.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from lit_rlhf.causes.archive import Batch, prompts, responses
from lit_rlhf.causes.estimates import Estimate, average, spread
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Attempts, Lab
from lit_rlhf.causes.reward_check import check_reward, check_validation_reward
from lit_rlhf.causes.reward_hacking import check_reward_hacking
from lit_rlhf.conditions import Condition
from lit_rlhf.conditions.base import is_affected
from lit_rlhf.conditions.metric_names import ENGINE_KL, ENTROPY, KL, LENGTH

SIGMAS = 2.5
SIGMAS_OF_MANY = 3.0  # for a score that was the best of many, and where several measures are tried
LEAST_LOSS = 0.15  # of the spread of the responses' scores
LEAST_DIFFERENCE = 0.15  # as a share, in length or entropy, between two sets of prompts
CLEAR_SIGN = 0.5  # and between two sets of weights
PENALTY_SHARE = 0.25  # of what a lapse costs the task, that a penalty may still pay for it

Measure = Callable[[Attempts], float]


@dataclass(frozen=True)
class Healthy:
    """The weights that a rollback would go back to."""

    step: int
    score: float  # what the run scored with them
    swapped_in: Callable[[], AbstractContextManager[None]]


def find_cause(lab: Lab, alarms: Sequence[Condition], healthy: Healthy) -> Explanation:
    """`alarms` are the conditions that fired."""
    change = check_reward(lab)
    if change and change.is_outage:
        return change
    in_validation = [alarm for alarm in alarms if is_affected(alarm.metric, "validation")]
    if in_validation and not change and (found := check_validation_reward(lab)):
        return found
    if not change and (found := check_reward_hacking(lab)):
        return found

    trial = Trial(lab, healthy)
    if found := trial.worse_policy() or trial.shown_sign(alarms):
        return replace(found, new_baseline=change.new_baseline if change else None)
    if change:
        return change
    if in_validation:  # its prompts never change within a run
        return Explanation("policy", "the policy is to blame, as the reward scores stored responses as before")
    if found := trial.fall_from_peak() or trial.other_prompts():
        return found
    if any(alarm.is_early_sign for alarm in alarms):
        return Explanation("policy", "the policy is to blame, as neither the reward nor the prompts have changed")
    return Explanation("chance", f"it was chance: {trial.comparison}", "training")


class Trial:
    def __init__(self, lab: Lab, healthy: Healthy) -> None:
        self.lab, self.archive, self.healthy = lab, lab.archive, healthy
        asked = prompts([*self.archive.controls, *self.archive.recent] or self.archive.latest)
        self.live = dict(zip((prompt.ids for prompt in asked), lab.sample(asked), strict=True))
        with healthy.swapped_in():
            self.old = dict(zip(self.live, lab.sample(asked), strict=True))
        everything = [scored for side in (self.live, self.old) for each in side.values() for scored in each.responses]
        self.least_loss = LEAST_LOSS * spread(scored.merit for scored in everything)

    @property
    def comparison(self) -> str:
        live, old = (average(map(_merit, side.values())) for side in (self.live, self.old))
        return (
            f"on the same {len(self.live)} prompts it scores {live:.3g}, against {old:.3g} at step {self.healthy.step}"
        )

    def worse_policy(self) -> Explanation | None:
        loss = self._lead_of_healthy(_merit)
        # Training on new prompts may cost a little on the old ones.
        hardening = self._mean(_merit, self.archive.peak) - self._mean(_merit, self.archive.recent)
        least = max(self.least_loss, hardening.mean / 2) if hardening.exceeds(0, SIGMAS) else self.least_loss
        if not loss.exceeds(least, SIGMAS):
            return None
        gains = {
            name: -weight * self._lead_of_healthy(_part(name)).mean for name, weight in self.lab.penalty_weights.items()
        }
        winners = {name: gain for name, gain in gains.items() if gain > loss.mean / 2}
        if not winners:
            return Explanation("policy", f"the policy got worse: {self.comparison}")
        part = max(winners, key=winners.__getitem__)
        evidence = (
            f"the reward {part!r} is winning over the task: it pays {winners[part]:.3g} more, "
            f"while without it, {self.comparison}"
        )
        return Explanation("penalty", evidence, part=part, factor=PENALTY_SHARE * loss.mean / winners[part])

    def shown_sign(self, alarms: Sequence[Condition]) -> Explanation | None:
        """An early sign that is the weights' doing, whatever the reward and the prompts have done meanwhile."""
        for metric in (alarm.metric for alarm in alarms if alarm.is_early_sign):
            if metric in (ENGINE_KL, KL):
                return Explanation("policy", "no reward and no prompts can explain that")
            if measure := {ENTROPY: _entropy, LENGTH: _length}.get(metric):
                live, old = (average(map(measure, side.values())) for side in (self.live, self.old))
                if abs(self._lead_of_healthy(measure)).exceeds(CLEAR_SIGN * min(live, old), SIGMAS):
                    change = f"on the same prompts it is {live:.3g}, against {old:.3g} at step {self.healthy.step}"
                    return Explanation("policy", f"the policy is to blame: {change}")
        return None

    def fall_from_peak(self) -> Explanation | None:
        """Whether it does worse than it did on the same prompts, though the healthy weights do no better."""
        recorded = Estimate.of(scored.merit for scored in responses(self.archive.peak))
        now = self._mean(_merit, self.archive.peak)
        fall = recorded - now
        if not fall.exceeds(2 * self.least_loss, SIGMAS_OF_MANY):
            return None
        change = f"prompts on which it scored {recorded.mean:.3g} now give {now.mean:.3g}"
        old = average(_merit(self.old[prompt.ids]) for prompt in prompts(self.archive.peak))
        if self.lab.has_environment and self.healthy.score - old > fall.mean / 2:
            return Explanation("environment", f"a tool is failing: {change}, and {old:.3g} with the healthy weights")
        return Explanation("policy", f"the policy got worse: {change}")

    def other_prompts(self) -> Explanation | None:
        for name, measure in (("score", _merit), ("length", _length), ("entropy", _entropy)):
            now = self._mean(measure, self.archive.recent)
            for earlier in (self.archive.peak, self.archive.opening):
                then = self._mean(measure, earlier)
                least = self.least_loss if measure is _merit else LEAST_DIFFERENCE * then.mean
                if abs(then - now).exceeds(least, SIGMAS_OF_MANY):
                    evidence = (
                        f"the prompts have changed: the same weights' {name} is {then.mean:.3g} on earlier ones "
                        f"and {now.mean:.3g} on the latest; {self.comparison}"
                    )
                    return Explanation("prompts", evidence, "training")
        return None

    def _lead_of_healthy(self, measure: Measure) -> Estimate:
        return Estimate.paired(*([measure(each) for each in side.values()] for side in (self.old, self.live)))

    def _mean(self, measure: Measure, batches: Sequence[Batch]) -> Estimate:
        """Of the live weights, on these batches' prompts."""
        return Estimate.of(measure(self.live[prompt.ids]) for prompt in prompts(batches))


def _merit(attempts: Attempts) -> float:
    return average(scored.merit for scored in attempts.responses)


def _length(attempts: Attempts) -> float:
    return average(sum(scored.sample.own_tokens) for scored in attempts.responses)


def _entropy(attempts: Attempts) -> float:
    return attempts.entropy


def _part(name: str) -> Measure:
    return lambda attempts: average(scored.scores.parts[name] for scored in attempts.responses)
