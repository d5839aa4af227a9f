"""Turns a metric into Plotly's traces, at a size that does not grow with the run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from lit_rlhf.conditions.base import mean
from lit_rlhf.history.reading import History

MOST_POINTS = 4_000  # in a chart's curves of one metric, over all runs
SMOOTHED_FROM, MEANS = 500, 200  # readings; and the points of the line that then shows their trend

Json = dict[str, Any]


class Curve:
    """One metric. Every point of it is a reading at its own step, however many are left out."""

    def __init__(self, history: History, metric: str, most_points: int = MOST_POINTS, zero_beside: str = "") -> None:
        rows = [row for row in history if metric in row[1] or (zero_beside and zero_beside in row[1])]
        self.steps, self.values = [step for step, _ in rows], [metrics.get(metric, 0.0) for _, metrics in rows]
        self.finite = list(filter(math.isfinite, self.values))
        # Of how many neighbours only the lowest and the highest are drawn.
        self.thinned = math.ceil(2 * len(self.steps) / most_points) if len(self.steps) > most_points else 0
        self.smoothed = math.ceil(len(self.steps) / MEANS) if len(self.steps) > SMOOTHED_FROM else 0

    def __bool__(self) -> bool:
        return bool(self.finite)

    @property
    def broken(self) -> dict[int, float]:
        """The readings that are not finite, by step."""
        if len(self.finite) == len(self.values):
            return {}
        return {step: value for step, value in zip(self.steps, self.values, strict=True) if not math.isfinite(value)}

    def traces(self, colour: str, dash: str, is_sparse: bool) -> Iterator[Json]:
        """The line has a gap wherever a reading is not finite."""
        drawn = self._extremes() if self.thinned else range(len(self.steps))
        points = {"x": [self.steps[at] for at in drawn], "y": [rounded(self.values[at]) for at in drawn]}
        dots = 6 if len(self.finite) == 1 or (is_sparse and len(drawn) < 30) else 3 if self.broken else 0
        style = {
            "mode": "lines+markers" if dots else "lines",
            "marker": {"color": colour, "size": dots},
            "line": {"color": colour, "width": 1.8 if len(drawn) < 100 else 1.2, "dash": dash},
        }
        if not self.smoothed:
            yield points | style
            return
        yield points | style | {"opacity": 0.4, "line": {"color": colour, "width": 1}}
        spans, means = self.means(self.smoothed)
        middles = [(first + last) / 2 for first, last in spans]
        line = {"color": colour, "width": 1.8, "dash": dash}
        yield {"x": middles, "y": means, "customdata": spans, "mode": "lines", "line": line}

    def means(self, size: int) -> tuple[list[tuple[int, int]], list[float | None]]:
        """Of each `size` readings, with their first and last step."""
        groups = self._groups(size)
        finite = (list(filter(math.isfinite, self.values[group.start : group.stop])) for group in groups)
        spans = [(self.steps[group[0]], self.steps[group[-1]]) for group in groups]
        return spans, [rounded(mean(values or [math.nan])) for values in finite]

    def _extremes(self) -> Sequence[int]:
        kept = {0, len(self.steps) - 1}
        for group in self._groups(self.thinned):
            finite = [at for at in group if math.isfinite(self.values[at])] or group[:1]
            kept.update(pick(finite, key=self.values.__getitem__) for pick in (min, max))
        return sorted(kept)

    def _groups(self, size: int) -> list[range]:
        every = range(len(self.steps))
        return [every[at : at + size] for at in every[::size]]


def rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
