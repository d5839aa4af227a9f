"""The few numbers that head a run's card."""

from dataclasses import dataclass

from lit_rlhf.conditions.metric_names import (
    ACCURACY,
    DIVERSITY,
    ENTROPY,
    KL,
    LENGTH,
    LOSS,
    SCORE,
    TASK_SCORE,
    VALIDATION,
    VALIDATION_LOSS,
)
from lit_rlhf.report.analysis import Change
from lit_rlhf.report.diagnosis import Diagnosis

USUAL = {SCORE: "training score", VALIDATION: "validation score", KL: "KL to the reference", DIVERSITY: "diversity"}
USUAL |= {LOSS: "training loss", VALIDATION_LOSS: "validation loss", ACCURACY: "validation accuracy"}
NAMES = USUAL | {TASK_SCORE: "task score", LENGTH: "length", ENTROPY: "entropy"}
MOST_FIGURES = 4


@dataclass(frozen=True)
class Figure:
    name: str
    start: float | None
    end: float
    when: str


def figures(diagnosis: Diagnosis) -> list[Figure]:
    """From before a drop to after it, if the run has one; else from its start to the weights that it ended with."""
    kept, drop = diagnosis.kept, diagnosis.drop
    if drop and diagnosis.verdict.tone != "good":
        changes = ({drop.metric: drop.change} | drop.moved).items()
        return [_figure(NAMES[metric], change) for metric, change in changes if metric in NAMES][:MOST_FIGURES]
    shown = {metric: kept.change(metric) for metric in USUAL if len(kept.values(metric)) > 1}
    return [_figure(USUAL[metric], change, with_start=metric != KL) for metric, change in shown.items()]


def _figure(name: str, change: Change, with_start: bool = True) -> Figure:
    spans = [change.start_span, change.end_span] if with_start else [change.end_span]
    when = " → ".join(f"at {first:,}" if first == last else f"mean of {first:,}–{last:,}" for first, last in spans)
    return Figure(name, change.start if with_start else None, change.end, when)
