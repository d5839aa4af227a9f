"""What a diagnosis is made of. In a sentence, backticks mark a flag or a name to type."""

from dataclasses import dataclass, field
from typing import Literal

from lit_rlhf.conditions.base import noise
from lit_rlhf.conditions.metric_names import (
    ACCURACY,
    CHOSEN_LOG_RATIO,
    DIVERSITY,
    ENTROPY,
    KL,
    KL_COEF,
    LENGTH,
    LOSS,
    SCORE,
    TASK_SCORE,
    VALIDATION,
    VALIDATION_LOSS,
)
from lit_rlhf.history.run import Run
from lit_rlhf.report.analysis import RunAnalysis
from lit_rlhf.report.words import number

LEAST_KL_COEF = 0.02  # what Rollback lifts the coefficient to
WATCH = "To end the next run at its first alarm, leave `lit-rlhf watch LOG --on_alarm COMMAND` running beside it."

Tone = Literal["good", "unsure", "bad"]

SUBJECTS = {
    SCORE: "The training score",
    TASK_SCORE: "The score without penalties and bonuses",
    VALIDATION: "The validation score",
    LOSS: "The training loss",
    VALIDATION_LOSS: "The validation loss",
    ACCURACY: "The validation accuracy",
    CHOSEN_LOG_RATIO: "The chosen responses' log-ratio to the reference",
    LENGTH: "The responses' mean length",
    "tools/error_fraction": "The share of tool calls that failed",
    "response/turns": "The mean number of turns",
    ENTROPY: "Entropy",
    KL: "The KL to the reference",
    "actor/grad_norm": "The gradient norm",
    "train/grad_norm": "The gradient norm",
    "response/truncated": "The share of responses that were cut off",
    DIVERSITY: "The share of distinct token pairs",
    "kl/engine": "The KL between sampler and trainer",
    "sampling/staleness": "The tokens' mean staleness",
}
UNITS = {CHOSEN_LOG_RATIO: " nats a token", KL: " nats a token", ENTROPY: " nats a token", LENGTH: " tokens"}


@dataclass(frozen=True)
class Finding:
    title: str
    summary: str
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    tone: Tone = "bad"
    since: int | None = None  # the iteration from which it shows


def movements(analysis: RunAnalysis, *names: str) -> list[str]:
    """A sentence on each of these metrics that the run logged."""
    sentences = []
    for name in names:
        if not (change := analysis.change(name)):
            continue
        start, end, unit = number(change.start), number(change.end), UNITS.get(name, "")
        if name == SCORE and (scatter := noise(analysis.values(SCORE))):
            unit = f", with noise of ±{scatter:.2g}"
        if name.startswith("val/") and analysis.last_logged(name) == 0:
            sentences.append(f"{SUBJECTS[name]} was {end} before training.")
        elif name == KL or len(analysis.values(name)) == 1:  # a KL starts at 0
            sentences.append(f"{SUBJECTS[name]} is {end}{unit}.")
        elif start == end:
            sentences.append(f"{SUBJECTS[name]} stayed at {end}{unit}.")
        else:
            sentences.append(f"{SUBJECTS[name]} went from {start} to {end}{unit}.")
    return sentences


def is_steered(run: Run) -> bool:
    """Whether a controller sets the KL coefficient, so that the flag would not last."""
    return any(event.kl_target is not None for event in run.events)


def _is_foreign(run: Run) -> bool:
    return run.trainer.options is not None


def more_penalty(run: Run, analysis: RunAnalysis) -> list[str]:
    coef = analysis.end(KL_COEF)
    if is_steered(run):
        return ["Lower the `target` of `AdaptiveKL`, or start it from a higher `--model.kl_coef`."]
    if run.options.get("model.use_reference") is False:
        return ["Hold the policy near its start with `--model.use_reference true` and a `--model.kl_coef` above 0."]
    if _is_foreign(run) and not analysis.values(KL):
        flags = f"--model.use_reference true --model.kl_coef {LEAST_KL_COEF}"
        return [f"The log shows no KL to a reference. If the run has no KL penalty, add one: `{flags}`."]
    if coef == 0:
        return [f"The run has no KL penalty. Add one: `--model.kl_coef {LEAST_KL_COEF}`."]
    if coef > 0:
        return [f"Raise the KL penalty from {coef:.2g}: `--model.kl_coef {max(3 * coef, LEAST_KL_COEF):.2g}`."]
    return ["Raise the KL penalty, `--model.kl_coef`."]


def scaled_rate(analysis: RunAnalysis, factor: float) -> list[str]:
    verb = "Lower" if factor < 1 else "Raise"
    rate = max(analysis.values("actor/lr"), default=0)  # the flag sets a schedule's peak
    if rate > 0:
        return [f"{verb} the learning rate from {rate:.1e}: `--model.actor_lr {rate * factor:.1e}`."]
    return [f"{verb} `--model.actor_lr`."]


def guards(run: Run) -> list[str]:
    if _is_foreign(run):
        return [WATCH]
    has_rolled_back = any(event.action == "rollback" for event in run.events)
    if has_rolled_back or "Rollback" in str(run.options.get("trainer.callbacks")):
        return []
    return ["Add `--config callbacks/recommended.yaml`, which holds the policy back, and returns to healthy weights."]
