"""Watches real TRL runs, and diagnoses each from its three logs: python -m benchmarks.watch [--seeds N] [FOLDER]

One rate ruins the policy as it warms up, and `--on_alarm` is to end that run. The other is healthy.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import ROOT, TRL_VERSIONS, install_trl
from benchmarks.study import language
from lit_rlhf.history.run import read_run
from lit_rlhf.report.diagnosis import diagnose

RATES = {"ruinous": 0.2, "healthy": 0.001}
STEPS, PAUSE = 80, 0.25
END_IT = 'kill "$TRAINER"'


def watched(model: Path, folder: Path, rate: float, seed: int, trl: Path) -> str:
    """The watcher starts before the trainer has written a step."""
    folder.mkdir(parents=True)
    console, output = folder / "console.log", folder / "output"
    training = [sys.executable, "-u", "-m", "benchmarks.watch.trl_side", model, output, rate, STEPS, seed, PAUSE]
    with console.open("wb") as log:
        environment = os.environ | {"PYTHONPATH": str(trl)}
        trainer = subprocess.Popen(list(map(str, training)), cwd=ROOT, stdout=log, stderr=log, env=environment)
    try:
        watching = [sys.executable, "-m", "lit_rlhf", "watch", str(console), "--on_alarm", END_IT]
        environment = os.environ | {"TRAINER": str(trainer.pid)}
        watcher = subprocess.run(watching, cwd=ROOT, capture_output=True, text=True, env=environment, timeout=900)
        trainer.wait(timeout=60)
    finally:
        trainer.kill()

    events = [f"{event['action']} at {event['step']}" for event in map(json.loads, watcher.stdout.splitlines())]
    lines = [f"watch exited {watcher.returncode} after {events or 'no event'}, and TRL {trainer.returncode}"]
    state = max(output.glob("*/trainer_state.json"), key=lambda file: int(file.parent.name.rpartition("-")[2]))
    for name, path in {"state file": state, "console": console, "event file": output / "runs"}.items():
        verdict = diagnose(run := read_run(path)).verdict
        lines.append(f"{name}, to step {run.last_step}: {verdict.title}. {''.join(verdict.advice[:1])}")
    return "\n  ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.watch", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="keeps the model and the logs")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--trl", type=Path, help="a folder that holds TRL; by default it is installed")
    options = parser.parse_args()
    trl = options.trl or install_trl(TRL_VERSIONS["grpo"])
    with tempfile.TemporaryDirectory() as scratch:
        language.prepare(folder := (options.folder or Path(scratch)).resolve())
        runs = Path(tempfile.mkdtemp(prefix="watched_", dir=folder))
        for seed in range(1, options.seeds + 1):
            for name, rate in RATES.items():
                outcome = watched(folder / "model", runs / f"{name}_{seed}", rate, seed, trl)
                print(f"{name}, seed {seed}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
