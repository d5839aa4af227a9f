"""Whether one model is better than another on the same prompts, and a page with their responses side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import mpmath

from lit_rlhf.errors import UsageError
from lit_rlhf.history.files import write_atomically
from lit_rlhf.report.page import template
from lit_rlhf.report.words import counted, number

CONFIDENCE = 0.95
MOST_SHOWN = 500  # prompts


@dataclass(frozen=True)
class Answered:
    """One model's scored responses to a row of the prompt file."""

    origin: str
    problem: int  # the same for copies of one prompt
    prompt: str
    responses: Sequence[str]
    scores: Sequence[float]
    images: Sequence[str] = ()

    @property
    def score(self) -> float:
        known = [score for score in self.scores if math.isfinite(score)]
        return fmean(known) if known else math.nan


class Comparison:
    """Each prompt gives one difference, so that its own difficulty cancels. Copies of a prompt count once."""

    def __init__(self, a: Sequence[Answered], b: Sequence[Answered]) -> None:
        of_b = {row.origin: row for row in b if math.isfinite(row.score)}
        self.rows = [(row, of_b[row.origin]) for row in a if math.isfinite(row.score) and row.origin in of_b]
        self.unpaired = len({row.origin for row in (*a, *b)}) - len({row.origin for row, _ in self.rows})
        copies = defaultdict(list)
        for first, second in self.rows:
            copies[first.problem].append((first.score, second.score))
        # Where all rows are one prompt, as with an environment that sets the task, each row is a problem.
        problems = [[pair] for pair in next(iter(copies.values()))] if len(copies) == 1 else copies.values()
        self.scores = [tuple(map(fmean, zip(*pairs, strict=True))) for pairs in problems]
        if len(self.scores) < 2:
            raise UsageError(f"Both models have a score on {counted(len(self.scores), 'prompt')}. An interval takes 2.")

    def figures(self) -> dict[str, Any]:
        differences = [b - a for a, b in self.scores]
        count, difference = len(differences), fmean(differences)
        reach = _students_quantile(count - 1) * stdev(differences) / math.sqrt(count)
        return {
            "a": fmean(a for a, _ in self.scores),
            "b": fmean(b for _, b in self.scores),
            "difference": difference,
            "interval": [difference - reach, difference + reach],
            "win_rate": fmean(0.5 if each == 0 else each > 0 for each in differences),
            "prompts": count,
        }

    def verdict(self) -> str:
        figures = self.figures()
        low, high = figures["interval"]
        finding = "B is better than A" if low > 0 else "B is worse than A" if high < 0 else "Neither is clearly better"
        return (
            f"{finding}: on {counted(figures['prompts'], 'prompt')}, B − A is {number(figures['difference'])}, "
            f"with a {CONFIDENCE:.0%} interval from {number(low)} to {number(high)}."
        )

    def write_page(self, path: Path, names: Sequence[str]) -> None:
        """From B's greatest gain to its greatest loss."""
        rows = sorted(self.rows, key=lambda pair: pair[0].score - pair[1].score)
        shown = rows[:: math.ceil(len(rows) / MOST_SHOWN)]
        page = template("comparison.html").render(comparison=self, figures=self.figures(), rows=shown, names=names)
        write_atomically(path, page.encode())


def _students_quantile(degrees: int) -> float:
    def excess(t: float) -> float:
        return mpmath.betainc(0.5, degrees / 2, 0, t * t / (degrees + t * t), regularized=True) - CONFIDENCE

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect"))
