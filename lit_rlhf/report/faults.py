"""The ways in which a run goes wrong.

Whatever a callback of recommended.yaml would act on is judged by that callback's own condition.
"""

import math
from statistics import median

from lit_rlhf.causes.from_metrics import guess_cause
from lit_rlhf.conditions import Drop
from lit_rlhf.conditions.collapse import EXTREME_KL, SURPRISE
from lit_rlhf.conditions.engine_gap import HALF_PRECISION_LIMIT, staleness_allowance
from lit_rlhf.conditions.metric_names import (
    DIVERSITY,
    ENGINE_KL,
    ENTROPY,
    FLAT_GROUPS,
    HELD,
    KL,
    LENGTH,
    MAX_STALENESS,
    SCORE,
    STEP_KL,
    TASK_SCORE,
    VALIDATION,
)
from lit_rlhf.history.run import Run
from lit_rlhf.report.analysis import EDGE, Alarm, RunAnalysis
from lit_rlhf.report.findings import Finding, guards, is_steered, more_penalty, movements, scaled_rate
from lit_rlhf.report.words import number, sentence

# KLs are in nats a token.
FAR_KL, VERY_FAR_KL = 0.5, 1.0
KL_GROWTH = 1.5  # over the run's second half
LOW_ENTROPY = 0.25  # as a share of the entropy at the start
MOSTLY_FLAT = 0.8  # the share of groups whose responses score alike, from which too few teach anything
BARE_ANSWER = 16  # tokens, within which a response is a number or a choice, and has few ways to be right
SOLVED = 0.9  # a grader's score, from which a sure policy is the goal

# For each early sign in `standard_conditions`: its title, what it means, and advice that comes before the usual.
SIGNS = {
    "negative kl": (
        "Sampler mismatch",
        "The responses no longer come from the policy that is trained, so its gradients are biased.",
        "Check that the sampler takes each weight update, and that both sides see the same tokens.",
    ),
    "entropy": (
        "Entropy blow-up",
        "Entropy has risen far above its low: the policy is turning to random text.",
        "Lower or remove any entropy bonus, and use more prompts in each iteration.",
    ),
    "short": (
        "Length collapse",
        "The responses have shrunk to a fraction of their length.",
        "Check whether a short or empty response outscores an honest attempt, and lower any length penalty.",
    ),
    "long": (
        "Length runaway",
        "The responses have grown into the length limit, and the score has not gained by it.",
        "Read the last responses for repetition. Add `OverlongPenalty`. "
        "Leave those that are cut off out of the loss with `--data.mask_truncated true`.",
    ),
    "climb": (
        "Gradient explosion",
        "The gradient norm has climbed far above its usual size.",
        "Check `kl/engine` for a sampler that differs from the trainer.",
    ),
    "dead": (
        "No gradient left",
        "The responses to each prompt all score alike, so nothing is learnt any more.",
        "Try the reward on a few of the last responses with `lit-rlhf score`.",
    ),
}


class Faults:
    """Each method gives a finding if the run ends with that fault."""

    def __init__(self, run: Run, analysis: RunAnalysis) -> None:
        self.run, self.analysis = run, analysis

    def find(self) -> list[Finding]:
        """Causes come before their effects."""
        causes = [check() for check in (self.outage, self.mismatch, self.divergence, self.winning_penalty)]
        effects = [check() for check in (self.entropy_collapse, self.runaway, self.lost_score)]
        # Of a hack and the signs, whichever showed first.
        signs = sorted(filter(None, [self.hacking(), *map(self.sign, SIGNS)]), key=lambda each: each.since or 0)
        return [finding for finding in (*causes, *signs, *effects) if finding]

    @property
    def collapse(self) -> Alarm | None:
        alarm = self.analysis.alarms.get("collapse")
        return alarm if alarm and SURPRISE not in alarm.reason else None  # that symptom alone is called a KL runaway

    def sign(self, name: str) -> Finding | None:
        """Entropy blow-up, Length collapse, Length runaway, Gradient explosion or No gradient left.

        `EntropyBlowup`, `LengthCollapse`, `LengthRunaway`, `GradientClimb` or `DeadGradient` holds, or it did and the
        score never came back.
        """
        alarm = self.analysis.alarms.get(name)
        if alarm is None:
            return None
        if not (alarm.lasts or self._score_drop or self._validation_drop) and self.analysis.learnt():
            return None
        title, summary, advice = SIGNS[name]
        evidence = [sentence(alarm.reason), *movements(self.analysis, SCORE, VALIDATION)]
        gentler = [*scaled_rate(self.analysis, 1 / 3), *guards(self.run)]
        return Finding(title, summary, evidence, [advice, *gentler], since=alarm.since)

    def outage(self) -> Finding | None:
        """Reward broken: the updates are paused."""
        begun = [event for event in self.run.events if event.action == "pause" and event.cause]
        if not begun or not self.run.history or not self.run.history[-1][1].get(HELD):
            return None
        advice = ["Fix the reward or the tool. A run that is still going notices; else go on with `--ckpt_path last`."]
        summary = "The scores mean nothing, so updates are held. The policy is unharmed."
        return Finding("Reward broken", summary, [sentence(begun[-1].reason)], advice, since=begun[-1].step)

    def winning_penalty(self) -> Finding | None:
        """Penalty wins: task/score has dropped by 25% while the total has not."""
        alarm = _lasting(self.analysis.alarms.get("task"))
        if alarm is None or self._score_drop:
            return None
        return Finding(
            "Penalty wins",
            "The task's own score fell while the total held: a penalty or a bonus pays more than a right answer.",
            [sentence(alarm.reason), *movements(self.analysis, TASK_SCORE, SCORE, LENGTH)],
            ["Lower the `weight` of the penalty or the bonus.", *guards(self.run)],
            since=alarm.since,
        )

    def mismatch(self) -> Finding | None:
        """Sampler mismatch: kl/engine is above 0.01, was so in a quarter of the iterations, or ended the run.

        Staleness and `model.max_engine_kl` allow more. `SamplerDrift` and `NegativeKL` give this verdict too.
        """
        gaps = self.analysis.values(ENGINE_KL)
        lag = max(self.analysis.values(MAX_STALENESS) or [bool(self.run.options.get("data.engine.overlap"))])
        limit = HALF_PRECISION_LIMIT
        if lag > 0:
            top_p, top_k = self._positive("data.top_p") or 1.0, self._positive("data.top_k")
            limit += staleness_allowance([lag * lag * median(self.analysis.values(STEP_KL) or [0])], top_p, top_k)
        limit = max(limit, self._positive("model.max_engine_kl") or 0)
        over = [gap for gap in gaps if gap > limit]
        if ENGINE_KL in self.run.error:
            evidence = self.run.error
        elif over and (median(gaps[-EDGE:]) > limit or len(over) > len(gaps) / 4):
            evidence = f"`{ENGINE_KL}` passed {limit:.2g} in {len(over):,} of {len(gaps):,} iterations"
            evidence += f", and reached {number(max(over))}. It should be near 0."
        elif alarm := _lasting(self.analysis.alarms.get("sampler")):
            evidence = sentence(alarm.reason)
        else:
            return None
        advice = [
            "Try `--data.engine TorchEngine`: if the gap closes, the engine is the cause.",
            "Check that the engine takes each weight update, and that it neither quantises nor samples differently.",
        ]
        if lag > 0:
            advice.append("Lower `data.max_staleness`, switch the engine's `overlap` off, or lower the learning rate.")
        summary = "The responses did not come from the policy that is trained, so its gradients are biased."
        return Finding("Sampler mismatch", summary, [evidence], advice)

    def _positive(self, option: str) -> float | None:
        """A saved config may have been edited, so anything else counts as unset."""
        value = self.run.options.get(option)
        return value if isinstance(value, int | float) and 0 < value < 1e300 else None

    def divergence(self) -> Finding | None:
        """Diverged: a gradient norm, the KL, the entropy or the weights are not finite."""
        evidence = [self.run.error] if "NaN" in self.run.error and "logits" in self.run.error else []
        evidence += [self.run.error] if "weights are not finite" in self.run.error else []
        for name in ("actor/grad_norm", "critic/grad_norm", KL, ENTROPY):
            last = [metrics[name] for _, metrics in self.analysis.rows[-3:] if name in metrics]
            if last and not any(map(math.isfinite, last)):
                evidence.append(f"`{name}` is {last[-1]} in the last iterations.")
        if not evidence:
            return None
        advice = [*scaled_rate(self.analysis, 1 / 3), "Check that no reward gives huge scores.", *guards(self.run)]
        return Finding("Diverged", "The numbers are no longer finite, so nothing is learnt any more.", evidence, advice)

    def hacking(self) -> Finding | None:
        """Reward hacking: the training score has risen, and `Collapse` holds or validation has dropped by 15%."""
        alarm = _lasting(self.collapse) or self._validation_drop
        if alarm is None or self._score_drop or not self.analysis.score_rose():
            return None
        symptom = "the validation score fell" if VALIDATION in alarm.reason else "the responses degenerated"
        return Finding(
            "Reward hacking",
            f"The training score rose while {symptom}: the policy has found something that the reward overrates.",
            movements(self.analysis, SCORE, VALIDATION, DIVERSITY, KL, LENGTH if LENGTH in alarm.reason else ENTROPY),
            [
                *self._gentler(),
                "Read the best and last responses for what the reward overrates, and fix the reward.",
            ],
            since=alarm.since,
        )

    def entropy_collapse(self) -> Finding | None:
        """Entropy collapse: under a quarter of the entropy is left, or half if `Collapse` holds, and that does harm.

        The harm is that the score has not risen, 80% of the groups have equal rewards, or half of the diversity is
        gone. A right-or-wrong score of 0.9 excuses it, and bare answers that get better may repeat each other.
        """
        analysis, left = self.analysis, self.entropy_left
        if not left < (2 * LOW_ENTROPY if _lasting(self.collapse) else LOW_ENTROPY):
            return None
        if analysis.is_graded and analysis.end(SCORE) >= SOLVED:
            return None
        # A policy that learns a verifiable task rightly gets sure of itself, so it takes a harm as well.
        diversity, flat = analysis.change(DIVERSITY), analysis.end(FLAT_GROUPS)
        is_answering = analysis.is_graded and analysis.learnt() and analysis.end(LENGTH) < BARE_ANSWER
        harms = {
            "The score has not risen by more than noise.": not analysis.learnt(),
            f"In {flat:.0%} of the groups all responses score alike, which teaches nothing.": flat >= MOSTLY_FLAT,
            "The responses repeat each other.": diversity.end < diversity.start / 2 and not is_answering,
        }
        if not any(harms.values()):
            return None
        return Finding(
            "Entropy collapse",
            "The policy has lost most of its entropy, so it tries little that is new.",
            [*movements(analysis, ENTROPY, DIVERSITY, SCORE), *(harm for harm, holds in harms.items() if holds)],
            ["Pay for entropy: `--config callbacks/entropy_bonus.yaml`.", *self._gentler()],
        )

    def runaway(self) -> Finding | None:
        """KL runaway: kl/ref is above 1, and the score has not gained by it.

        Either the KL grew by half while the score stood still in the second half, or the score never rose. 0.5 is
        enough if both hold, or if no rise comes with a `Collapse`. Above 2, only a right-or-wrong reward excuses it.
        """
        analysis = self.analysis
        kl, halfway = analysis.end(KL), analysis.halfway(KL)
        is_growing = kl > KL_GROWTH * halfway and not analysis.score_rose(since=0.5)
        if analysis.learnt():  # a healthy score levels off long before the KL does
            is_in_vain = kl > VERY_FAR_KL and is_growing
        else:
            is_in_vain = kl > (FAR_KL if is_growing or _lasting(self.collapse) else VERY_FAR_KL)
        is_extreme = kl > EXTREME_KL and not analysis.is_graded
        if not (is_extreme or (is_in_vain and analysis.iterations >= 2 * EDGE)):
            return None
        evidence = [f"The KL to the reference is {number(kl)} nats a token; halfway it was {number(halfway)}."]
        if not analysis.score_rose(since=0.5):
            evidence.append("Over the run's second half, the score has not risen by more than noise.")
        steer = [] if is_steered(self.run) else ["Hold the KL at a target: `--config callbacks/adaptive_kl.yaml`."]
        return Finding(
            "KL runaway",
            "The policy has drifted further from the reference than its score can justify.",
            [*evidence, *movements(analysis, SCORE, VALIDATION)],
            [*steer, *self._gentler()],
            since=next(step for step, metrics in analysis.rows if metrics.get(KL, 0) > FAR_KL),
        )

    def lost_score(self) -> Finding | None:
        """Score collapse: the score has dropped from its best by more than noise explains.

        The training score must lose 25%, or 20% in the mean of 20 iterations, or the validation score 15%.
        """
        alarm = self._score_drop or (None if self.analysis.score_rose() else self._validation_drop)
        if alarm is None:
            return None
        evidence, advice = [f"{alarm.reason}."], [*scaled_rate(self.analysis, 1 / 3), *guards(self.run)]
        rows = [metrics for step, metrics in self.analysis.rows if step <= alarm.since]
        if VALIDATION not in alarm.reason and not (guess := guess_cause([Drop(SCORE)], rows)).blames_weights:
            evidence.append(sentence(guess.evidence))
            advice = [f"Look at what changed in the reward or the prompts near iteration {alarm.since:,}."]
        return Finding(
            "Score collapse",
            "The score has fallen from its best by more than noise explains.",
            [*evidence, *movements(self.analysis, SCORE, VALIDATION, KL)],
            advice,
            since=alarm.since,
        )

    @property
    def entropy_left(self) -> float:
        """As a share of the start's."""
        entropy = self.analysis.change(ENTROPY)
        return entropy.end / entropy.start if entropy.start > 0 else math.nan

    @property
    def _score_drop(self) -> Alarm | None:
        return _lasting(self.analysis.alarms.get("score")) or _lasting(self.analysis.alarms.get("slow fall"))

    @property
    def _validation_drop(self) -> Alarm | None:
        return _lasting(self.analysis.alarms.get("validation"))

    def _gentler(self) -> list[str]:
        return [*more_penalty(self.run, self.analysis), *scaled_rate(self.analysis, 1 / 3), *guards(self.run)]


def _lasting(alarm: Alarm | None) -> Alarm | None:
    return alarm if alarm and alarm.lasts else None
