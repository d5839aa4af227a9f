"""The study's pictures."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.scenarios import STRESS, SUCCESS_SHARE
from benchmarks.study.tables import Scores
from benchmarks.study.trials import Outcome
from benchmarks.study.versus_trl import Curves

COLOURS = {"none": "#d1495b", "recommended": "#00798c"}
ARMS = {"none": "none", "recommended": "guarded"}
LABELS = {"none": "no callbacks", "recommended": "recommended.yaml"}


def gains(scores: Scores, file: Path) -> None:
    names = sorted(scores.names("guarded", STRESS), key=lambda name: name not in scores.deadly)
    figure, (axes,) = _figure(1, (8.5, 10))
    for arm, colour in COLOURS.items():
        points = [(gain, row) for row, name in enumerate(names) for gain in scores.gains([name], ARMS[arm])]
        across, rows = np.array(points).T
        axes.scatter(across, rows + (0.15 if arm == "none" else -0.15), 18, colour, alpha=0.6, lw=0, label=LABELS[arm])
    axes.axvline(SUCCESS_SHARE, color="black", lw=1, ls="--", label="success")
    axes.axhline(len(scores.deadly) - 0.5, color="grey", lw=1)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="true quality gained, as a share of the well-tuned run's gain", ylim=(len(names) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(file)


def with_and_without(runs: dict[str, Outcome], trouble: str, file: Path) -> None:
    """Every seed, with a mark where a rollback was."""
    titles = {"reward/score": "score", "response/distinct_2": "distinct token pairs", "kl/ref": "KL to the reference"}
    figure, panels = _figure(3, (10, 3))
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        for arm, colour in COLOURS.items():
            for at, run in enumerate(run for name, run in runs.items() if name.startswith(f"{trouble}-{arm}")):
                values = _series(run, metric)
                axes.plot(values.keys(), values.values(), colour, lw=1.4, label=None if at else LABELS[arm])
                steps = [event["step"] for event in run["events"] if event["action"] == "rollback"]
                axes.plot(steps, [values[step] for step in steps], "kx", ms=6)
        axes.set(title=title, xlabel="iteration", ylim=(0, None))
    panels[0].plot([], [], "kx", label="a rollback")
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(file)


def score_against_kl(runs: dict[float, Outcome], file: Path, smooth: int = 5) -> None:
    figure, (axes,) = _figure(1, (5.5, 3.4))
    for target, run in runs.items():
        kl, score = (_smoothed(list(_series(run, name).values()), smooth) for name in ("kl/ref", "reward/score"))
        (line,) = axes.plot(kl, score, marker=".", ms=4, lw=1, label=f"target {target}")
        axes.plot(kl[-1], score[-1], "o", color=line.get_color(), ms=8)
        axes.axvline(target, color=line.get_color(), lw=1, ls=":")
    axes.set(xlabel="kl/ref, nats a token", ylabel=f"score, mean of {smooth} iterations")
    axes.legend(frameon=False)
    figure.savefig(file)


def beside_trl(sides: dict[str, Curves], file: Path) -> None:
    figure, panels = _figure(2, (8, 3))
    for axes, name in zip(panels, ("reward", "kl"), strict=True):
        for (side, curves), colour in zip(sides.items(), ("#00798c", "#edae49"), strict=True):
            runs = np.array(curves[name])
            steps = np.arange(1, runs.shape[1] + 1)
            axes.plot(steps, runs.mean(0), colour, label=side)
            axes.fill_between(steps, runs.min(0), runs.max(0), color=colour, alpha=0.2, lw=0)
        axes.set(title=f"{name}: mean and range of the seeds", xlabel="iteration")
    panels[0].legend(frameon=False)
    figure.savefig(file)


def _series(run: Outcome, metric: str) -> dict[int, float]:
    return {step: metrics[metric] for step, metrics in run["history"] if metric in metrics}


def _smoothed(values: list[float], span: int) -> list[float]:
    return [fmean(values[end - span : end]) for end in range(span, len(values) + 1)]


def _figure(panels: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    figure = Figure(size, dpi=100, layout="constrained")
    row = list(figure.subplots(1, panels, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, row
