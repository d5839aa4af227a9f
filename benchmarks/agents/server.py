"""An asynchronous run of `lit-rlhf fit` against a real `vllm serve`, with a rollback, a kill and a resume.

python -m benchmarks.agents.server
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import yaml

from tests.engines.server import KEY_VARIABLE, serve
from tests.tiny import build_model, read_jsonl, read_metrics, write_jsonl

ITERATIONS, ROLLBACK_AT, KILL_AT, PROMPTS, TOKENS = 50, 12, 26, 2, 24


def share_of_a(response: str) -> float:
    return response.split().count("a") / TOKENS


def config(folder: Path, policy: str, url: str) -> str:
    prompts = [f"{first} {second}" for first in "bcdefghijk" for second in "bcdefghijk"]
    at_step = {"metric": "step", "limit": ROLLBACK_AT - 0.5, "cooldown": 999}
    once = {"class_path": "lit_rlhf.conditions.Above", "init_args": at_step}
    rollback = {"class_path": "Rollback", "init_args": {"when": [once], "lr_factor": 1.0}}
    options = {
        "checkpoint_every": 4,
        "trainer": {"max_steps": ITERATIONS, "default_root_dir": str(folder / "run"), "callbacks+": [rollback]},
        "model": {"policy": policy, "algorithm": "grpo", "actor_lr": 5e-4},
        "data": {
            "train_files": write_jsonl(folder / "prompts.jsonl", prompts),
            "rewards": [{"class_path": "FunctionReward", "init_args": {"function": f"{__file__}:share_of_a"}}],
            "engine": {"class_path": "VLLMServerEngine", "init_args": {"urls": url, "api_key_env": KEY_VARIABLE}},
            "prompts_per_iteration": PROMPTS,
            "max_new_tokens": TOKENS,
            "max_staleness": 2,
        },
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(options))
    return str(folder / "config.yaml")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = Path(scratch), Path(scratch, "run")
        policy = build_model(folder / "policy", "llama", hidden_size=64, head_dim=32, max_position_embeddings=128)
        with serve(policy, folder / "server.log") as server:
            command = [sys.executable, "-m", "lit_rlhf", "fit", "--config", config(folder, policy, server.url)]
            first = subprocess.Popen(command, start_new_session=True)
            while not (run / f"rollouts/step_{KILL_AT:06}.jsonl").exists():
                assert first.poll() is None
                time.sleep(0.02)
            os.killpg(first.pid, signal.SIGKILL)
            first.wait()
            subprocess.run([*command, "--ckpt_path", "last"], check=True)

        rows = read_metrics(run)
        prompts = [row["prompt"] for file in sorted(run.glob("rollouts/*.jsonl")) for row in read_jsonl(file)[::8]]
        scores = [float(row["reward/score"]) for row in rows]
        print("events:", [(event["step"], event["action"]) for event in read_jsonl(run / "events.jsonl")])
        print("each step once:", [int(row["step"]) for row in rows] == list(range(1, ITERATIONS + 1)))
        print(f"prompts: {len(set(prompts))} distinct of {len(prompts)}, from a file of {ITERATIONS * PROMPTS}")
        print("sampling/staleness:", *(f"{float(row['sampling/staleness']):.1f}" for row in rows))
        print(f"score: {fmean(scores[:5]):.2f} in the first 5 iterations, {fmean(scores[-5:]):.2f} in the last 5")


if __name__ == "__main__":
    main()
