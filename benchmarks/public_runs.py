"""Replays recommended.yaml on runs that others published: python -m benchmarks.public_runs FOLDER

The folder's index.csv gives each file's label, and for a collapse its last_good_step and half_gain_lost_step.
"""

import argparse
import copy
import csv
import warnings
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runs import ROOT
from lit_rlhf.callbacks import StabilityCallback
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.cli.replay import read_callbacks
from lit_rlhf.errors import UsageWarning
from lit_rlhf.events import Event
from lit_rlhf.history.run import read_run
from lit_rlhf.report.diagnosis import diagnose

GRACE = 5  # steps after half of the gain is lost


@dataclass(frozen=True)
class Replayed:
    labels: dict[str, str]
    events: list[Event]
    verdict: str

    @property
    def alarm(self) -> Event | None:
        return next((event for event in self.events if event.action in ("rollback", "stop")), None)

    def is_caught_by(self, column: str, grace: int = 0) -> bool:
        return self.alarm is not None and self.alarm.step <= int(self.labels[column]) + grace

    @property
    def is_adjusted(self) -> bool:
        return any(event.action == "adjust" and event.callback != "GradientGuard" for event in self.events)


def replay_all(folder: Path) -> list[Replayed]:
    callbacks = read_callbacks([ROOT / "callbacks/recommended.yaml"])
    with (folder / "index.csv").open(encoding="utf-8") as index:
        return [_replay(folder, labels, copy.deepcopy(callbacks)) for labels in csv.DictReader(index)]


def tally(runs: list[Replayed]) -> dict[str, int]:
    collapsed, healthy = ([run for run in runs if run.labels["label"] == label] for label in ("collapsed", "healthy"))
    return {
        "collapses": len(collapsed),
        "caught in time": sum(run.is_caught_by("half_gain_lost_step", GRACE) for run in collapsed),
        "caught before the fall": sum(run.is_caught_by("last_good_step") for run in collapsed),
        "collapses called healthy": sum(run.verdict == "Healthy" for run in collapsed),
        "healthy runs": len(healthy),
        "rolled back or stopped": sum(run.alarm is not None for run in healthy),
        "adjusted": sum(run.is_adjusted for run in healthy),
        "called healthy": sum(run.verdict == "Healthy" for run in healthy),
    }


def _replay(folder: Path, labels: dict[str, str], callbacks: list[StabilityCallback]) -> Replayed:
    run = read_run(folder / labels["file"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UsageWarning)  # each log lacks some metrics
        events = list(replay(callbacks, run.history, run.last_step))
    return Replayed(labels, events, diagnose(run).verdict.title)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.public_runs", description=__doc__)
    parser.add_argument("folder", type=Path)
    runs = replay_all(parser.parse_args().folder)
    for run in runs:
        fall = " to ".join(filter(None, (run.labels["last_good_step"], run.labels["half_gain_lost_step"])))
        alarm = f"{run.alarm.action} at {run.alarm.step}: {run.alarm.reason[:70]}" if run.alarm else ""
        print(f"{run.labels['file']:20}{run.verdict:20}{fall:12}{alarm}")
    print(*(f"{name}: {count}" for name, count in tally(runs).items()), sep="\n")


if __name__ == "__main__":
    main()
