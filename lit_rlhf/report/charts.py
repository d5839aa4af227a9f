"""The report's charts, as Plotly's JSON. Its Python classes would add seconds to the end of every run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

from lit_rlhf.conditions.base import mean
from lit_rlhf.conditions.engine_gap import HALF_PRECISION_LIMIT
from lit_rlhf.conditions.metric_names import (
    ACCURACY,
    CHOSEN_LOG_RATIO,
    DIVERSITY,
    ENGINE_KL,
    ENTROPY,
    FLAT_GROUPS,
    KL,
    KL_COEF,
    LENGTH,
    LOSS,
    SCORE,
    STEP_KL,
    TEACHER_KL,
    VALIDATION,
    VALIDATION_LOSS,
)
from lit_rlhf.history.run import Run
from lit_rlhf.report.curves import MOST_MARKS, Curve, Json, event_marks, label, notable, undone_stretches
from lit_rlhf.report.words import duration

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")
PHASES = ("tokenising", "weight_sync", "sampling", "scoring", "evaluating", "updating")
UNDONE = "#64748b"
LOG_FROM = 100  # the highest value over the lowest


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    metrics: Mapping[str, str]  # each with its name in the legend, if that is not its own
    shows: tuple[float, ...] = (0,)  # values that the axis takes in, so that a small wiggle looks small
    may_be_log: bool = False
    only_if_nonzero: bool = False


PANELS = (
    Panel("Score", "The mean reward, before any KL penalty.", {SCORE: "training", VALIDATION: "validation"}, ()),
    Panel(
        "Loss",
        "Validation that rises while training falls is overfitting.",
        {LOSS: "training", VALIDATION_LOSS: "validation"},
        (),
    ),
    Panel(
        "Accuracy",
        "The share of pairs that are ranked right.",
        {"train/accuracy": "training", ACCURACY: "validation"},
        (0, 1),
    ),
    Panel(
        "Rewards of the pairs",
        "Under DPO, β times the log-ratio to the reference.",
        {"train/chosen_reward": "chosen", "train/rejected_reward": "rejected"},
        (),
    ),
    Panel("Chosen responses", "Their log-ratio to the reference, in nats a token.", {CHOSEN_LOG_RATIO: ""}, ()),
    Panel("KL to the teacher", "Nats a token, on the policy's own samples.", {TEACHER_KL: ""}),
    Panel("KL to the reference", "Nats a token. It grows in a healthy run too.", {KL: KL}),
    Panel("Diversity", "The share of a batch's token pairs that are distinct.", {DIVERSITY: ""}, (0, 1)),
    Panel("KL coefficient", "The penalty for each nat.", {KL_COEF: ""}),
    Panel("KL of one step", "How far one iteration moved the policy.", {STEP_KL: ""}),
    Panel("KL of the sampler", "Against the trainer. It should be near 0.", {ENGINE_KL: ""}, (0, HALF_PRECISION_LIMIT)),
    Panel("Entropy", "Nats a token.", {ENTROPY: ""}),
    Panel("Length", "Tokens in a response.", {LENGTH: ""}),
    Panel(
        "Gradient norms",
        "Before clipping.",
        {"actor/grad_norm": "actor", "critic/grad_norm": "critic"},
        may_be_log=True,
    ),
    Panel("Learning rate", "The policy's, with the callbacks' cuts.", {"actor/lr": ""}),
    Panel("Gradient norm", "Before clipping.", {"train/grad_norm": ""}, may_be_log=True),
    Panel("Learning rate", "With the callbacks' cuts.", {"train/lr": ""}),
    Panel("Flat groups", "The share whose responses all score alike.", {FLAT_GROUPS: ""}, (0, 1), only_if_nonzero=True),
)


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    traces: list[Json]
    layout: Json
    metric: str = ""


def colours(runs: Mapping[str, Run]) -> dict[str, str]:
    return dict(zip(runs, cycle(COLOURS)))


def charts(runs: Mapping[str, Run]) -> list[Chart]:
    """Those that any of the runs has the metrics for."""
    drawn = [*(_over_iterations(panel, runs) for panel in PANELS), _score_against_kl(runs), _time(runs)]
    return [chart for chart in drawn if chart.traces]


def _over_iterations(panel: Panel, runs: Mapping[str, Run]) -> Chart:
    """One run's metrics differ by colour. With several runs the colour is the run's, and they differ by dash."""
    traces: list[Json] = []
    shapes: list[Json] = []
    values: list[float] = []
    is_alone = len(runs) == 1
    for (name, run), colour in zip(runs.items(), colours(runs).values(), strict=True):
        curves = {metric: Curve(run.history, metric) for metric in panel.metrics}
        curves = {metric: c for metric, c in curves.items() if c and (any(c.highs) or not panel.only_if_nonzero)}
        for metric, curve in curves.items():
            place, part = list(panel.metrics).index(metric), panel.metrics[metric] or metric
            values += curve.lows + curve.highs
            style = {"mode": "lines+markers"} if metric.startswith("val/") and len(curve.steps) < 30 else {}
            if is_alone:
                traces += curve.traces(part, COLOURS[place], **style)
            else:
                full_name = f"{name}, {part}" if len(panel.metrics) > 1 else name
                traces += curve.traces(full_name, colour, "dot" if place else "solid", **style)
        if KL in curves:
            traces += _kl_target(run, "target" if is_alone else f"{name}, target", COLOURS[1] if is_alone else colour)
        if curves and (events := notable(run.events, MOST_MARKS // len(runs) + 1)):
            traces.append(event_marks(events, next(iter(curves.values()))))
            shapes += undone_stretches(events, UNDONE if is_alone else colour)
    layout = {
        "meta": "iterations",
        "xaxis": {"range": _iterations(runs), "title": {"text": "iteration"}},
        "yaxis": _value_axis(panel, values),
        "shapes": shapes,
        "hovermode": "x unified",
        # Several runs share the legend at the top of the page.
        "showlegend": is_alone and sum(trace.get("showlegend", True) for trace in traces) > 1,
    }
    first, *others = panel.metrics
    dotted = "" if is_alone else "".join(f" Dotted: {panel.metrics[metric]}." for metric in others)
    return Chart(panel.title, panel.caption + dotted, traces, layout, metric="" if others else first)


def _value_axis(panel: Panel, values: list[float]) -> Json:
    if panel.may_be_log and values and 0 < LOG_FROM * min(values) < max(values):
        return {"type": "log", "dtick": 1, "tickformat": "~g"}
    if not panel.shows:
        return {}
    top = max([*panel.shows, *values]) or 1
    return {"autorangeoptions": {"include": [-0.04 * top, 1.05 * top]}}  # with room for a line at either end


def _iterations(runs: Mapping[str, Run]) -> list[float]:
    steps = [run.history[at][0] for run in runs.values() if run.history for at in (0, -1)] or [0]
    margin = max(max(steps) - min(steps), 1) / 40
    return [min(steps) - margin, max(steps) + margin]


def _kl_target(run: Run, name: str, colour: str) -> Iterator[Json]:
    if targets := [(event.step, target) for event in run.events if (target := event.kl_target) is not None]:
        steps, levels = zip(*targets, (run.last_step, targets[-1][1]), strict=True)
        line = {"color": colour, "width": 1.5, "dash": "dash", "shape": "hv"}
        yield {"name": label(name), "x": steps, "y": levels, "mode": "lines", "line": line}


def _score_against_kl(runs: Mapping[str, Run]) -> Chart:
    traces = []
    for (name, run), colour in zip(runs.items(), colours(runs).values(), strict=True):
        both = [(at, row) for at, row in run.history if math.isfinite(row.get(KL, math.nan) + row.get(SCORE, math.nan))]
        if kl := Curve(both, KL):
            fading = [round(0.25 + 0.75 * (at + 1) / len(kl.steps), 2) for at in range(len(kl.steps))]
            points = {"x": kl.means, "y": Curve(both, SCORE).means, "customdata": kl.steps, "mode": "markers"}
            tip = "iteration %{customdata}<br>KL %{x}, score %{y}<extra></extra>"
            marker = {"color": colour, "size": 6, "opacity": fading}
            traces.append(points | {"name": label(name), "hovertemplate": tip, "marker": marker})
    layout = {"xaxis": {"title": {"text": "KL to the reference"}}, "showlegend": False}
    return Chart("Score against KL", "What the drift has bought. Later iterations are stronger.", traces, layout)


def _time(runs: Mapping[str, Run]) -> Chart:
    traces = []
    for (name, run), colour in zip(runs.items(), colours(runs).values(), strict=True):
        curves = {phase.replace("_", " "): Curve(run.history, f"time/{phase}") for phase in PHASES}
        seconds = {phase: mean(curve.means) for phase, curve in curves.items() if curve}
        if (total := sum(seconds.values())) > 0:
            shares = [f"{duration(spent)} · {spent / total:.0%}" for spent in seconds.values()]
            bars = {"type": "bar", "orientation": "h", "x": list(seconds.values()), "y": list(map(label, seconds))}
            style = {"textposition": "auto", "marker": {"color": colour}, "hoverinfo": "text+name", "cliponaxis": False}
            traces.append(bars | style | {"name": label(name), "text": shares})
    axes = {"xaxis": {"title": {"text": "seconds"}}, "yaxis": {"autorange": "reversed", "showgrid": False}}
    return Chart("Where the time went", "In a mean iteration.", traces, axes | {"showlegend": False})
