"""This project and TRL in turn on the same work: time, memory, and the share of the arithmetic floor.

python -m benchmarks.speed train.jsonl [--model NAME] [--device cuda]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.runs import ROOT, TRL_VERSIONS, Timing, fit, install_trl, run
from lit_rlhf import RLHFModule, RolloutDataModule
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.loading import load_skeleton


def time_trl(config: dict[str, Any], micro_batch: int, arguments: argparse.Namespace, place: Path | None) -> Timing:
    """`place` holds TRL, unless the environment does."""
    with tempfile.TemporaryDirectory() as name:
        settings = {name: getattr(arguments, name) for name in ("iterations", "device", "precision")}
        Path(name, "job.json").write_text(json.dumps(config | settings | {"micro_batch": micro_batch}))
        peak = run([sys.executable, "-m", "benchmarks.trl_side", name], **{"PYTHONPATH": str(place)} if place else {})
        result = json.loads(Path(name, "result.json").read_text())
    return Timing(result["ends"], result["tokens"], result["gpu_bytes"] or peak)


def time_ours(workload: str, config: dict[str, Any], arguments: argparse.Namespace) -> Timing:
    policy = config["model"]["policy"]
    flags = [f"--model.policy={policy}", f"--data.train_files={arguments.questions}", "--data.engine=TorchEngine"]
    flags += [f"--trainer.max_steps={arguments.iterations}", f"--trainer.precision={arguments.precision}"]
    if workload == "ppo":
        scorer = config["data"]["rewards"][0] | {"init_args": {"base": policy}}
        flags.append(f"--data.rewards={json.dumps([scorer])}")
    return fit(f"benchmarks/{workload}.yaml", *flags, device=arguments.device)


def product_rate(device: str, precision: str) -> float:
    """Operations a second in a large matrix product, at its best."""
    size, dtype = 2048 if device == "cpu" else 8192, torch.float32 if precision == "32-true" else torch.bfloat16
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def needed_flops(config: dict[str, Any], iterations: int, response_tokens: int) -> dict[str, float]:
    """In a mean iteration, by phase: no padding, each prompt once, and only the passes that the algorithm needs."""
    options = {name: value for name, value in config["data"].items() if name != "rewards"}
    module, data = RLHFModule(**config["model"]), RolloutDataModule(rewards=[lambda response: 0.0], **options)
    data.prepare(module)
    count = data.prompts_per_iteration
    prompts = [data.train_batches.prompts[at].ids for at in range(count, count * iterations)]
    rows = tuple(prompt for prompt in prompts for _ in range(data.plan.samples_per_prompt))
    sequences = Sequences(rows, ((0,) * response_tokens,) * len(rows), response_tokens)
    flops = Flops.of(load_skeleton(module.policy_source))
    policy = flops(sequences) / (iterations - 1)
    critic = (policy - flops.by_logits * len(rows) * response_tokens / (iterations - 1)) * module.algorithm.has_critic
    return {"sampling": policy, "scoring": critic, "evaluating": policy, "updating": 3 * (policy + critic)}


def beside_trl(ours: Timing, config: dict[str, Any], arguments: argparse.Namespace) -> None:
    version, peers = TRL_VERSIONS[config["model"]["algorithm"]], []
    print(f"  {'lit-rlhf':<36}{ours}", flush=True)
    for micro_batch in arguments.trl_micro_batches:
        peers.append(time_trl(config, micro_batch, arguments, install_trl(version)))
        print(f"  {f'TRL {version}, micro-batches of {micro_batch}':<36}{peers[-1]}", flush=True)
    if peers:
        speed = min(peer.seconds for peer in peers) / ours.seconds
        memory = ours.peak_bytes / min(peer.peak_bytes for peer in peers)
        print(f"  {speed:.2f} times the speed of TRL's fastest, in {memory:.2f} of the memory of its smallest")


def compare(workload: str, arguments: argparse.Namespace) -> None:
    config = yaml.safe_load((ROOT / f"benchmarks/{workload}.yaml").read_text())
    config["model"]["policy"] = arguments.model or config["model"]["policy"]
    config["data"]["train_files"] = str(arguments.questions)
    print(f"{workload}: {config['model']['policy']}, {arguments.device}, {arguments.precision}", flush=True)

    beside_trl(ours := time_ours(workload, config, arguments), config, arguments)

    rate = product_rate(arguments.device, arguments.precision)
    flops = needed_flops(config, arguments.iterations, round(ours.mean("response/length")))
    phases = {phase: (needed, ours.mean(f"time/{phase}")) for phase, needed in flops.items()}
    print(f"  the floor, at {rate / 1e9:.0f} GFLOP/s:")
    for phase, (needed, spent) in (phases | {"in all": (sum(flops.values()), ours.seconds)}).items():
        print(f"    {phase:<12}{needed / rate:6.2f} s of {spent:6.2f} s{needed / rate / spent:6.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=lambda name: Path(name).absolute(), help="GSM8K as JSONL")
    parser.add_argument("--workloads", nargs="+", choices=TRL_VERSIONS, default=list(TRL_VERSIONS))
    parser.add_argument("--model", help="in place of the workload's")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["32-true", "bf16-mixed"], help="by default, bf16 on a GPU")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--trl_micro_batches", type=int, nargs="*", default=[4, 8], help="responses; each is tried")
    given = parser.parse_args()
    given.precision = given.precision or ("32-true" if given.device == "cpu" else "bf16-mixed")
    for each in given.workloads:
        compare(each, given)
