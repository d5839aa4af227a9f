"""The report's charts, as Plotly's JSON. Its Python classes would add seconds to the end of every run.

Plotly reads markup in what it draws, so it draws no user's text: page.js writes the tips, and the template the keys.
"""

import colorsys
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from lit_rlhf.conditions.base import mean
from lit_rlhf.conditions.metric_names import KL, SCORE
from lit_rlhf.history.reading import finite_values
from lit_rlhf.history.run import Run
from lit_rlhf.report.curves import MOST_POINTS, SMOOTHED_FROM, Curve, Json, rounded
from lit_rlhf.report.event_markers import EventMarkers
from lit_rlhf.report.panels import Panel, panels
from lit_rlhf.report.words import duration, listed, visible

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")
DASHES = ("2px,3px", "7px,4px", "9px,3px,2px,3px")  # for a chart's metrics after the first
PHASES = ("tokenising", "weight_sync", "sampling", "scoring", "evaluating", "updating")
UNDONE = "#64748b"
LOG_FROM = 100  # the highest value over the lowest
LEAST_POINTS = 1_000  # of a curve, however many runs there are


@dataclass(frozen=True)
class Key:
    name: str
    colour: str
    dash: str = "solid"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    traces: list[Json]
    layout: Json
    metric: str = ""  # if it shows just one
    keys: list[Key] = field(default_factory=list)
    shows: tuple[float, ...] | None = None  # as a panel's; None unless it runs over the iterations
    has_broken: bool = False  # whether it marks readings that are not finite


def colours(runs: Mapping[str, Run]) -> dict[str, str]:
    """No two alike."""
    hues = (0.382 * at % 1 for at in range(len(runs)))
    more = ("#" + bytes(round(255 * each) for each in colorsys.hls_to_rgb(hue, 0.6, 0.6)).hex() for hue in hues)
    return dict(zip(runs, chain(COLOURS, more), strict=False))


def charts(runs: Mapping[str, Run], markers: Mapping[str, EventMarkers], rewards: Collection[str]) -> list[Chart]:
    """Those that any of the runs has the metrics for."""
    logged = set[str]().union(*(metrics for run in runs.values() for _, metrics in run.history))
    over_iterations = (
        _over_iterations(panel, runs, markers) for panel in panels(logged, rewards) if logged & panel.metrics.keys()
    )
    return [chart for chart in (*over_iterations, _score_against_kl(runs), _time(runs)) if chart and chart.traces]


def _over_iterations(panel: Panel, runs: Mapping[str, Run], markers: Mapping[str, EventMarkers]) -> Chart | None:
    """One run's metrics differ by colour. With several runs the colour is the run's, and they differ by dash."""
    is_alone, most_points = len(runs) == 1, max(MOST_POINTS // len(runs), LEAST_POINTS)
    found = {
        name: {each: Curve(run.history, each, most_points, panel.zero_beside) for each in panel.metrics}
        for name, run in runs.items()
    }
    curves = {name: {metric: curve for metric, curve in own.items() if curve} for name, own in found.items()}
    every = [curve for own in curves.values() for curve in own.values()]
    if not any(any(curve.finite) or not panel.only_if_nonzero for curve in every):
        return None
    keys = {
        metric: Key(visible(part), COLOURS[at]) if is_alone else Key(visible(part), UNDONE, ("solid", *DASHES)[at])
        for at, (metric, part) in enumerate(panel.metrics.items())
        if any(metric in own for own in curves.values())
    }
    traces: list[Json] = []
    strip: list[Json] = []
    shapes: list[Json] = []
    for name, colour in colours(runs).items():
        if not curves[name]:
            continue
        whose = "" if is_alone else visible(name)
        for metric, curve in curves[name].items():
            key = keys[metric]
            drawn = curve.traces(key.colour if is_alone else colour, key.dash, is_sparse=metric.startswith("val/"))
            traces += [trace | _named(whose, key.name) for trace in drawn]
        if KL in curves[name] and (target := _kl_target(runs[name], COLOURS[1] if is_alone else colour)):
            traces.append(target | _named(whose, "target"))
            keys["target"] = Key("target", COLOURS[1] if is_alone else UNDONE, DASHES[1])
        if trace := markers[name].trace(found[name], None if is_alone else colour):
            strip.append(trace | _named(whose, "") | {"y": [len(strip)] * len(trace["x"])})
        shapes += [each | {"name": whose} for each in markers[name].undone_stretches(UNDONE if is_alone else colour)]

    low, high = min(min(curve.finite) for curve in every), max(max(curve.finite) for curve in every)
    is_log = panel.may_be_log and 0 < LOG_FROM * low < high
    layout = _axes(runs, len(strip), is_log) | {"shapes": shapes}
    lacking = [visible(name) for name, own in curves.items() if not own]
    sentences = [
        *([panel.caption] if not panel.compares or len(keys) == len(panel.metrics) else []),
        *(["The axis is logarithmic."] if is_log else []),
        *_on_thinning(every),
        *([f"{listed(lacking)} logged none."] if lacking else []),
    ]
    metric, *others = (metric for metric in keys if metric in panel.metrics)
    return Chart(
        panel.title,
        " ".join(sentences),
        traces + strip,
        layout,
        metric="" if others else visible(metric),
        keys=[] if len(keys) == 1 and keys[metric].name in ("", metric) else list(keys.values()),
        shows=panel.shows,
        has_broken=any(curve.broken for name in runs if curves[name] for curve in found[name].values()),
    )


def _on_thinning(curves: list[Curve]) -> list[str]:
    smoothed, thinned = ({getattr(curve, size) for curve in curves} - {0} for size in ("smoothed", "thinned"))
    if not smoothed:
        return []
    pale = f"the lowest and highest of each {_sizes(thinned)}" if thinned else "each reading"
    return [f"Pale: {pale}. Strong: means of {_sizes(smoothed)}."]


def _sizes(sizes: set[int]) -> str:
    return " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))


def _named(run: str, part: str) -> Json:
    return {"name": ", ".join(filter(None, [run, part])), "meta": {"run": run, "part": part}}


def _axes(runs: Mapping[str, Run], rows_of_marks: int, is_log: bool) -> Json:
    steps = [run.history[at][0] for run in runs.values() if run.history for at in (0, -1)]
    steps += [event.step for run in runs.values() for event in run.events[-1:]]  # it may come after the last row
    margin, strip = max(max(steps) - min(steps), 1) / 40, min(0.07 * rows_of_marks, 0.3)
    layout: Json = {
        "xaxis": {"range": [min(steps) - margin, max(steps) + margin], "title": {"text": "iteration"}},
        "yaxis": {"type": "log" if is_log else "linear", "domain": [0, 1 - strip]},
    }
    return layout | ({"yaxis2": {"domain": [1 - strip, 1], "range": [rows_of_marks - 0.5, -0.5]}} if strip else {})


def _kl_target(run: Run, colour: str) -> Json | None:
    if not (targets := [(event.step, target) for event in run.events if (target := event.kl_target) is not None]):
        return None
    steps, levels = zip(*targets, (run.last_step, targets[-1][1]), strict=True)
    line = {"color": colour, "width": 1.5, "dash": DASHES[1], "shape": "hv"}
    return {"x": steps, "y": levels, "mode": "lines", "line": line}


def _score_against_kl(runs: Mapping[str, Run]) -> Chart:
    traces, is_of_means = [], False
    for name, colour in colours(runs).items():
        both = [
            row for row in runs[name].history if math.isfinite(row[1].get(KL, math.nan) + row[1].get(SCORE, math.nan))
        ]
        if len(set((kl := Curve(both, KL)).values)) < 2:
            continue
        size = math.ceil(len(both) / SMOOTHED_FROM)
        (spans, kls), (_, scores) = kl.means(size), Curve(both, SCORE).means(size)
        fading = [round(0.25 + 0.75 * (at + 1) / len(spans), 2) for at in range(len(spans))]
        points = {"x": kls, "y": scores, "text": [_iterations(*span) for span in spans], "mode": "markers"}
        marker = {"color": colour, "size": 6, "opacity": fading}
        traces.append(points | _named("" if len(runs) == 1 else visible(name), "") | {"marker": marker})
        is_of_means |= size > 1
    caption = (
        "What the drift has bought. Later iterations are stronger." + " A point is a mean of several." * is_of_means
    )
    return Chart("Score against KL", caption, traces, {"xaxis": {"title": {"text": "KL to the reference"}}})


def _iterations(first: int, last: int) -> str:
    return f"iteration {first:,}" if first == last else f"mean of iterations {first:,}–{last:,}"


def _time(runs: Mapping[str, Run]) -> Chart:
    traces = []
    for name, colour in colours(runs).items():
        seconds = dict(_phases(runs[name]))
        if 0 < (total := sum(seconds.values())) < math.inf:
            shares = [f"{duration(spent)} · {spent / total:.0%}" for spent in seconds.values()]
            bars = {"type": "bar", "orientation": "h", "x": list(map(rounded, seconds.values())), "y": list(seconds)}
            style = {"text": shares, "textposition": "auto", "marker": {"color": colour}, "cliponaxis": False}
            traces.append(bars | style | _named("" if len(runs) == 1 else visible(name), ""))
    axes = {"xaxis": {"title": {"text": "seconds"}}, "yaxis": {"autorange": "reversed", "showgrid": False}}
    return Chart("Where the time went", "In a mean iteration.", traces, axes)


def _phases(run: Run) -> Iterator[tuple[str, float]]:
    for phase in PHASES:
        if seconds := finite_values(run.history, f"time/{phase}"):
            yield phase.replace("_", " "), mean(seconds)
