"""One GRPO task here and in TRL, with equal settings."""

import json
import sys
from pathlib import Path

from benchmarks.runs import TRL_VERSIONS, install_trl, run
from benchmarks.study.scenarios import HEALTHY
from benchmarks.study.trials import Trial, outcomes

SCENARIO = HEALTHY["tone, GRPO"].but(mini_batches=1)
SEEDS = 5

Curves = dict[str, list[list[float]]]  # `reward` and `kl`, for each seed


def both_sides(seeds: range, folder: Path, workers: int = 1) -> dict[str, Curves]:
    file = folder / f"trl_{seeds.start}_to_{seeds.stop}.json"
    if not file.exists():
        trl = install_trl(TRL_VERSIONS["grpo"])
        run([sys.executable, "-m", "benchmarks.study.trl_side", folder, file, *seeds], PYTHONPATH=str(trl))
    theirs = json.loads(file.read_text())
    ours = [found["curves"] for found in outcomes([Trial(SCENARIO, "", seed) for seed in seeds], folder, workers)]
    coef = SCENARIO.options["kl_coef"]
    return {
        # TRL logs the KL by k3, as in its loss, where kl/ref is k1.
        "lit-rlhf": {
            "reward": [curves["reward/score"] for curves in ours],
            "kl": [[loss / coef for loss in curves["actor/kl_loss"]] for curves in ours],
        },
        "TRL": {name: [curves[name] for curves in theirs] for name in ("reward", "kl")},
    }
