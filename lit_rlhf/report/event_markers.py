"""Marks a run's events on a chart, in a strip of their own above the curves."""

import math
from collections.abc import Iterator, Mapping

from lit_rlhf.history.run import Run
from lit_rlhf.report.curves import Curve, Json
from lit_rlhf.report.event_summary import SEVERITY, combined_shares, most_severe, notable
from lit_rlhf.report.words import shortened, visible

MAX_MARKERS = 60  # iterations of a run
BROKEN = "not finite"
SYMBOLS = {
    "stop": ("x", "#dc2626"),
    "rollback": ("triangle-left", "#dc2626"),
    "pause": ("square", "#d97706"),
    "skip": ("triangle-up", "#d97706"),
    "warn": ("diamond", "#d97706"),
    "adjust": ("circle", "#64748b"),
    BROKEN: ("circle-open", "#dc2626"),
}


class EventMarkers:
    """One for each iteration, which has the symbol of its most severe event and tells of them all."""

    def __init__(self, run: Run) -> None:
        self.run, shares = run, combined_shares(run)
        shown = notable(run.events, MAX_MARKERS)
        self.left_out = len({event.step for event in run.events}) - len(shown)
        self.kinds: dict[int, str] = {step: most_severe(events) for step, events in shown.items()}
        self.lines = {
            step: [*dict.fromkeys(shortened(each.sentence, 400) for each in events), *filter(None, [shares.get(step)])]
            for step, events in shown.items()
        }

    @property
    def actions(self) -> list[str]:
        return list(self.kinds.values())

    def trace(self, curves: Mapping[str, Curve], colour: str | None) -> Json | None:
        """With the readings of these curves that are not finite. Without `colour`, each kind has its own."""
        kinds, lines = dict(self.kinds), dict(self.lines)
        for metric, curve in curves.items():
            broken = list(curve.broken.items())
            for step, value in broken[:: math.ceil(len(broken) / MAX_MARKERS) or 1]:
                kinds.setdefault(step, BROKEN)
                lines[step] = [f"{metric} is {value}.", *lines.get(step, [])]
        if not kinds:
            return None
        steps = sorted(kinds, key=lambda step: (BROKEN, *SEVERITY).index(kinds[step]))  # the most severe on top
        marker = {
            "symbol": [SYMBOLS[kinds[step]][0] for step in steps],
            "color": colour or [SYMBOLS[kinds[step]][1] for step in steps],
            "size": [11 if kinds[step] in ("stop", "rollback") else 7 for step in steps],
            "opacity": 1,
            "line": {"width": [1.5 if kinds[step] == BROKEN else 0 for step in steps]},
        }
        text = [visible("\n".join(lines[step])) for step in steps]
        return {"x": steps, "text": text, "yaxis": "y2", "mode": "markers", "marker": marker}

    def undone_stretches(self, colour: str) -> Iterator[Json]:
        for event in self.run.events:
            if event.restored_step is not None:
                span = {"type": "rect", "x0": event.restored_step, "x1": event.step, "yref": "paper", "y0": 0, "y1": 1}
                yield span | {"fillcolor": colour, "opacity": 0.1, "line": {"width": 0}, "layer": "below"}
