"""How soon AdaptiveKL holds its target, from a coefficient 100 times off: python -m benchmarks.kl_control

A one-layer GPT-2 learns with PPO to say "a". Its KL holds at the target with a coefficient near 0.15.
"""

import logging
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from lit_rlhf.callbacks import AdaptiveKL
from tests.tiny import Run, build_model

TARGET, RIGHT_COEF, WINDOW = 0.2, 0.15, 20


def kl_curve(folder: Path, coef: float, iterations: int, **rule: Any) -> list[float]:
    run = Run(
        folder / "run",
        build_model(folder / "model", n_layer=1),
        model={"kl_coef": coef, "actor_lr": 2e-4, "critic_lr": 1e-3, "mini_batches": 1},
        data={"prompts_per_iteration": 8, "samples_per_prompt": 8},
        callbacks=[AdaptiveKL(TARGET, **rule)],
        max_steps=iterations,
        save_rollouts=False,
        enable_checkpointing=False,
    )
    return run.column("kl/ref")


def settling_time(curve: list[float]) -> int:
    """The last iteration at which the KL's moving mean was more than 25% off."""
    ends = range(WINDOW, len(curve) + 1)
    return max((end for end in ends if abs(fmean(curve[end - WINDOW : end]) / TARGET - 1) > 0.25), default=0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # verl's rule moves by the batch size, so it is given the speed of a batch four times as large.
    for iterations, rule in ((200, {"rule": "damped"}), (1500, {"rule": "verl", "responses": 256})):
        for factor in (0.01, 100):
            with tempfile.TemporaryDirectory() as scratch:
                settled = settling_time(kl_curve(Path(scratch), RIGHT_COEF * factor, iterations, **rule))
            outcome = f"holds from iteration {settled + 1}" if settled < iterations else "does not settle"
            print(f"{rule['rule']} from {factor:g} times the right coefficient: {outcome}, of {iterations}", flush=True)
