"""Says how a run on demonstrations or pairs went, by the conditions that recommended.yaml guards it with.

- Loss spike: `LossSpike` holds. `recommended.yaml` then rolls back and halves the learning rate, and after 3 retries
  ends the run.
- Chosen responses unlikely: `ChosenUnlikely` holds. The preset then applies `AddSFTLoss`.
- Overfitting: `Overfitting` holds. The preset then ends the run, with the weights of the lowest validation loss.

A run with none of these is Healthy if its validation loss fell by 1%, or without validation if its training loss fell
by more than noise. These limits are rules of thumb, which were tried on tiny models and on `examples/whole_job`, and
not in the study.
"""

import math

from lit_rlhf.conditions import ChosenUnlikely, LossSpike, Overfitting
from lit_rlhf.conditions.base import noise
from lit_rlhf.conditions.metric_names import ACCURACY, CHOSEN_LOG_RATIO, LOSS, VALIDATION_LOSS
from lit_rlhf.conditions.trends import rises
from lit_rlhf.history.reading import finite_values
from lit_rlhf.history.run import Run
from lit_rlhf.report.analysis import RunAnalysis
from lit_rlhf.report.findings import Finding, movements
from lit_rlhf.report.words import counted, sentence

ENOUGH, ENOUGH_WHILE_GOING = 8, 50  # iterations after which a flat loss means something
LEAST_GAIN = 0.01  # of the validation loss
_GUARDS = "Add `--config callbacks/recommended.yaml`, which acts on this as it happens."


def supervised_findings(run: Run, analysis: RunAnalysis) -> list[Finding]:
    """The verdict comes first."""
    faults = [check(run, analysis) for check in (_divergence, _spike, _displacement, _overfitting)]
    return [fault for fault in faults if fault] or [_without_fault(run, analysis)]


def _divergence(run: Run, analysis: RunAnalysis) -> Finding | None:
    last = [metrics[LOSS] for _, metrics in analysis.rows if LOSS in metrics][-3:]
    if "weights are not finite" not in run.error and (not last or any(map(math.isfinite, last))):
        return None
    summary = "The numbers are no longer finite, so nothing is learnt any more."
    evidence = [run.error or f"`{LOSS}` is {last[-1]} in the last iterations."]
    return Finding("Diverged", summary, evidence, [_scaled_rate(analysis, 1 / 3), *_guards(run)])


def _spike(run: Run, analysis: RunAnalysis) -> Finding | None:
    alarm = analysis.replay(LossSpike())
    if alarm is None or not alarm.lasts:
        return None
    advice = [_scaled_rate(analysis, 1 / 3), "Warm it up with `--model.lr_warmup_iterations`.", *_guards(run)]
    summary = "The loss jumped far above its level, and has not come back."
    return Finding("Loss spike", summary, [sentence(alarm.reason), *_evidence(analysis)], advice, since=alarm.since)


def _displacement(run: Run, analysis: RunAnalysis) -> Finding | None:
    alarm = analysis.replay(ChosenUnlikely())
    if alarm is None or not alarm.lasts:
        return None
    advice = ["Add an SFT term, `--model.sft_coef 0.5`, or raise `--model.beta`.", _scaled_rate(analysis, 1 / 3)]
    summary = "The policy tells the pairs apart by making both sides unlikely, so it writes neither."
    evidence = [sentence(alarm.reason), *_evidence(analysis)]
    return Finding("Chosen responses unlikely", summary, evidence, [*advice, *_guards(run)], since=alarm.since)


def _overfitting(run: Run, analysis: RunAnalysis) -> Finding | None:
    alarm = analysis.replay(condition := Overfitting())
    if alarm is None or not condition.breaches:
        return None
    best = int(condition.history[-1]["low_step"])
    advice = ["Train on more rows, or for fewer iterations."]
    if run.stop and run.stop.restored_step is not None:
        advice.insert(0, f"The result holds the weights of iteration {run.stop.restored_step:,}, from before it.")
    elif best:
        advice.insert(0, f"Take the weights of iteration {best:,}: `lit-rlhf export` writes `checkpoints/best`.")
    summary = "The model is learning the training rows by heart, and does worse on others."
    evidence = [sentence(alarm.reason), *_evidence(analysis)]
    return Finding("Overfitting", summary, evidence, [*advice, *_guards(run)], since=alarm.since)


def _without_fault(run: Run, analysis: RunAnalysis) -> Finding:
    evidence, done = _evidence(analysis), len(analysis.values(LOSS))
    rollbacks = [event for event in run.events if event.action == "rollback"]
    if run.stop and rollbacks and run.stop.callback == rollbacks[-1].callback:
        summary = f"It went wrong again after each of {counted(len(rollbacks), 'rollback')}."
        return Finding("Unstable", summary, evidence, [_scaled_rate(analysis, 1 / 10)])
    if _has_learnt(analysis):
        title = f"Healthy after {counted(len(rollbacks), 'rollback')}" if rollbacks else "Healthy"
        is_validated = bool(analysis.values(VALIDATION_LOSS))
        advice = "Nothing." if is_validated else "Set `--data.val_files`, or overfitting cannot show."
        return Finding(title, "The loss fell by more than noise, and no fault shows.", evidence, [advice], tone="good")
    if done < (ENOUGH_WHILE_GOING if run.is_going else ENOUGH):
        summary = f"No fault shows in {counted(done, 'iteration')}, and no clear gain yet."
        return Finding("Too early to tell", summary, evidence, tone="unsure")
    held_out = analysis.change(VALIDATION_LOSS)
    factor = 1 / 3 if held_out.end > (1 + LEAST_GAIN) * held_out.start else 3
    advice_list = [_scaled_rate(analysis, factor), "Read a row as the model does, with `lit-rlhf check`."]
    return Finding("No learning", f"In {counted(done, 'iteration')}, the loss has not fallen.", evidence, advice_list)


def _has_learnt(analysis: RunAnalysis) -> bool:
    """Validation has the same rows each time, so it has no noise. Where there is some, it decides."""
    held_out = [finite_values(rows, VALIDATION_LOSS) for rows in (analysis.rows, *analysis.stretches(VALIDATION_LOSS))]
    if any(losses[1:] for losses in held_out):
        accuracy = analysis.change(ACCURACY)
        has_fallen = any(losses[-1] < (1 - LEAST_GAIN) * losses[0] for losses in held_out if losses)
        return has_fallen or accuracy.end > max(accuracy.start, 0.5) + 0.1
    stretches = ([-loss for loss in finite_values(rows, LOSS)] for rows in (analysis.rows, *analysis.stretches(LOSS)))
    return any(rises(gains, 0.1 * noise(gains)) for gains in stretches)


def _evidence(analysis: RunAnalysis) -> list[str]:
    return movements(analysis, LOSS, VALIDATION_LOSS, ACCURACY, CHOSEN_LOG_RATIO)


def _scaled_rate(analysis: RunAnalysis, factor: float) -> str:
    verb, rate = "Lower" if factor < 1 else "Raise", max(analysis.values("train/lr"), default=0)
    return (
        f"{verb} the learning rate from {rate:.1e}: `--model.lr {rate * factor:.1e}`."
        if rate
        else f"{verb} `--model.lr`."
    )


def _guards(run: Run) -> list[str]:
    return [] if "LossSpike" in str(run.options) else [_GUARDS]
