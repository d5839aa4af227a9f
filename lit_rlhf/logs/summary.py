"""Says what was read from a log. In a sentence, backticks mark a name."""

from itertools import pairwise
from statistics import median_low

from lit_rlhf.conditions.metric_names import (
    DIVERSITY,
    ENGINE_KL,
    ENTROPY,
    GRAD_NORM,
    KL,
    LENGTH,
    LOSS,
    SCORE,
    STEP_KL,
    VALIDATION,
    VALIDATION_LOSS,
)
from lit_rlhf.logs.log import Log
from lit_rlhf.logs.trainers import OURS

TOLD_RESTARTS = TOLD_SOURCES = 3
# What cannot be judged without each.
_NEEDED_IN_RL = {
    SCORE: "a fall in the training score",
    VALIDATION: "a gamed reward",
    KL: "a KL runaway",
    STEP_KL: "too large an update",
    ENGINE_KL: "a sampler that differs from the trainer",
    ENTROPY: "entropy that collapses or blows up",
    GRAD_NORM: "a gradient that explodes or dies",
    LENGTH: "responses that shrink or run away",
    DIVERSITY: "responses that grow alike",
}


def summarize_log(log: Log) -> list[str]:
    return [
        _extent(log),
        *log.source.notes,
        *_restarts(log),
        *filter(None, [_translations(log)]),
        *log.naming.notes,
        *filter(None, [_blind_spots(log)]),
    ]


def _extent(log: Log) -> str:
    steps = [step for step, row in log.history if SCORE in row or LOSS in row] or [step for step, _ in log.history]
    interval = median_low([later - step for step, later in pairwise(steps)] or [1])
    whose = "in lit-rlhf's names" if log.naming.trainer is OURS else f"from {log.naming.trainer.name}"
    extent = f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"
    extent += f" of {log.source.planned:,}" if (log.source.planned or 0) > steps[-1] else ""
    pace = f", logged every {interval:,} steps" if interval > 1 else ""
    return f"Read {log.source.format} {whose}: {extent}{pace}."


def _restarts(log: Log) -> list[str]:
    told = [
        f"After step {reached:,} the run went back to step {step:,}, and only the later attempt is judged."
        for reached, step in log.restarts[-TOLD_RESTARTS:]
    ]
    return [f"It was restarted {len(log.restarts):,} times.", *told] if len(log.restarts) > TOLD_RESTARTS else told


def _translations(log: Log) -> str:
    pairs = []
    for ours, theirs in log.naming.sources.items():
        if ours in log.names:
            is_mean = theirs[1:] and any(len(row.keys() & theirs) > 1 for _, row in log.history)
            shown = list(map(_code, theirs[:TOLD_SOURCES]))
            listed = f"the mean of {', '.join(shown)}" if is_mean else " or ".join(shown)
            listed += f" and {len(theirs) - TOLD_SOURCES:,} more" if theirs[TOLD_SOURCES:] else ""
            pairs.append(f"{listed} as {_code(ours)}")
    same = [_code(name) for name in _NEEDED_IN_RL if name in log.names and name not in log.naming.sources]
    pairs += [f"{', '.join(same)} as {'they are' if same[1:] else 'it is'}"] if same else []
    return f"Took {'; '.join(pairs)}." if pairs else ""


def _blind_spots(log: Log) -> str:
    needed = {VALIDATION_LOSS: "overfitting"} if LOSS in log.names and SCORE not in log.names else _NEEDED_IN_RL
    hints = {name: f", logged with {hint}" for name, hint in log.naming.trainer.hints.items()}
    gaps = [f"{fault} (no `{name}`{hints.get(name, '')})" for name, fault in needed.items() if name not in log.names]
    return f"Cannot judge {'; '.join(gaps)}." if gaps else ""


def _code(name: str) -> str:
    return f"`{name[:80].replace('`', chr(39))}`"
