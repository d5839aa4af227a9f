"""The progress bar: what a run is doing, how long it has left, and how it stands."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from lit_rlhf.conditions.metric_names import LOSS, SCORE
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.report.findings import Finding
from lit_rlhf.report.words import duration, number

TONES = {"good": "green", "unsure": "yellow", "bad": "bold red"}
RECENT = 40  # iterations that the time left is estimated from; enough to hold a validation or two
TREND_WIDTH = 12
LONGEST_BAR, BESIDE_BAR = 60, 54  # columns; beside it are the phase and the times
_BLOCKS = "▁▂▃▄▅▆▇█"
# In the order in which a narrow terminal keeps them.
_FIGURES = {
    SCORE: "score {}",
    LOSS: "loss {}",
    "kl/ref": "KL {}",
    "train/accuracy": "accuracy {}",
    "time/tokens_per_second": "{} tokens/s",
    "val/score": "validation {}",
    "val/loss": "validation loss {}",
    "val/accuracy": "validation accuracy {}",
    "actor/entropy": "entropy {}",
    "response/distinct_2": "distinct-2 {}",
    "response/length": "length {}",
}


class Progress:
    """Rich draws it from a thread of its own, so `update` replaces values and never changes one in place."""

    def __init__(self) -> None:
        self.step = 0
        self.planned: int | None = None
        self.is_validating = False
        self.metrics: dict[str, float] = {}
        self.verdict: Finding | None = None
        self._scores: list[float] = []
        self._trend = ""
        self._ends: deque[float] = deque(maxlen=RECENT + 1)
        self._due: float | None = None
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")

    def begin(self, step: int, planned: int | None) -> None:
        self.step, self.planned = step, planned
        self._ends.append(time.monotonic())

    def advance(self, step: int) -> None:
        self.step = step
        self._ends.append(now := time.monotonic())
        if self.planned:
            self._due = now + (now - self._ends[0]) / (len(self._ends) - 1) * (self.planned - step)

    def update(self, fresh: Mapping[str, float]) -> None:
        self.metrics = {**self.metrics, **fresh}
        if math.isfinite(value := fresh.get(SCORE, fresh.get(LOSS, math.nan))):
            self._scores.append(value)
            self._trend = sparkline(self._scores)

    def line(self, validated: bool) -> str:
        """For a log."""
        shown = [name for name in _FIGURES if name in self.metrics and not name.startswith("val/")]
        pieces = [f"iteration {self._count}", *(self._figure(name) for name in shown)]
        pieces += [duration(self.metrics["time/iteration"])] if "time/iteration" in self.metrics else []
        pieces += [self._figure(name) for name in _FIGURES if validated and name in self.metrics and name not in shown]
        return "  ".join([*pieces, *self._time_left(), *(f"[{piece.plain}]" for piece in self._health())])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        phase = "validating" if self.is_validating else Stopwatch.latest_phase.replace("_", " ")
        times = ", ".join([f"{duration(time.monotonic() - self._began)} so far", *self._time_left()])
        width = max(min(options.max_width - len(self._count) - BESIDE_BAR, LONGEST_BAR), 1)
        bar = ProgressBar(self.planned or 1, self.step if self.planned else 0, width, complete_style="cyan")
        row = Table.grid(padding=(0, 1))
        for _ in range(5):
            row.add_column(no_wrap=True)
        row.add_row(self._spinner, Text(f"{phase:<11}"), bar, Text(f" {self._count} ", "bold"), Text(times, "dim"))
        yield row

        line = Text(no_wrap=True)
        for piece in [*self._health(), *self._pieces()]:
            if len(line) + len(piece) + 2 > options.max_width:
                break
            line.append("  ").append(piece)
        yield line

    @property
    def _count(self) -> str:
        return f"{self.step}/{self.planned}" if self.planned else str(self.step)

    def _figure(self, name: str) -> str:
        return _FIGURES[name].format(number(self.metrics[name]))

    def _pieces(self) -> Iterator[Text]:
        for name in filter(self.metrics.__contains__, _FIGURES):
            before, _, after = _FIGURES[name].partition("{}")
            trend = f" {self._trend}" if name in (SCORE, LOSS) and self._trend else ""
            yield Text.assemble((before, "dim"), number(self.metrics[name]), (after, "dim"), (trend, "cyan"))

    def _time_left(self) -> list[str]:
        if self._due is None or self.step == self.planned:
            return []
        return [f"{duration(max(self._due - time.monotonic(), 1))} left"]

    def _health(self) -> list[Text]:
        verdict = self.verdict
        return [Text(verdict.title, TONES[verdict.tone])] if verdict and verdict.tone != "unsure" else []


def sparkline(values: list[float]) -> str:
    """The whole run in a few characters."""
    count = min(len(values), TREND_WIDTH)
    groups = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    means = [sum(group) / len(group) for group in groups]
    low, span = min(means), max(means) - min(means)
    return "".join(_BLOCKS[round((mean - low) / span * (len(_BLOCKS) - 1))] for mean in means) if span else ""
