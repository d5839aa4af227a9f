"""Tokens a second, MFU and peak memory."""

import argparse

import yaml

from benchmarks.gpu.bench import Bench, require, say
from benchmarks.gpu.models import vocabulary
from benchmarks.runs import ROOT, fit
from benchmarks.scripted import Scripted
from benchmarks.speed import time_trl


def long_responses(bench: Bench) -> None:
    """The trainer alone, with the sizes that it chooses itself. The responses are random, and log-normal in length."""
    data = {"engine": Scripted(bench.size(2400, 100), vocabulary(bench, "large")), "max_new_tokens": 16384}
    model = {"max_engine_kl": 1e9, "gradient_checkpointing": True}
    options = {"max_steps": 3, "enable_checkpointing": False}
    last = bench.fit("speed", "large", model, data | {"prompts_per_iteration": 8}, **options)[-1]
    tokens, seconds = last["response/count"] * last["response/length"], last["time/evaluating"] + last["time/updating"]
    mfu = f"{last['time/mfu']:.1%}" if "time/mfu" in last else "unknown on this device"
    say(f"GRPO on {tokens:,.0f} tokens: {tokens / seconds:,.0f} tokens/s through the reference and the update")
    say(f"MFU {mfu}; peak memory {last['time/peak_memory_gib']:.1f} GiB")
    require(last["actor/grad_norm"] > 0, "There was no gradient.")


def beside_trl(bench: Bench) -> None:
    """The workload of `benchmarks.speed`, with each side's own torch sampler."""
    config = yaml.safe_load((ROOT / "benchmarks/grpo.yaml").read_text())
    sizes = {"prompts_per_iteration": bench.size(8, 2), "max_new_tokens": bench.size(128, 16)}
    config["model"]["policy"] = bench.model("large")
    config["data"] |= sizes | {"train_files": str(bench.questions)}
    setting = argparse.Namespace(iterations=3, device=bench.device.type, precision=bench.size("bf16-mixed", "32-true"))

    flags = [f"--data.{name}={config['data'][name]}" for name in (*sizes, "train_files")]
    flags += [f"--model.policy={bench.model('large')}", "--data.engine=TorchEngine", "--trainer.max_steps=3"]
    ours = fit("benchmarks/grpo.yaml", *flags, device=bench.device.type)
    say(f"{'lit-rlhf':<10}{ours}")
    peer = time_trl(config, bench.size(16, 4), setting, place=None)
    say(f"{'TRL':<10}{peer}")
    say(f"{peer.seconds / ours.seconds:.2f} times the speed, in {ours.peak_bytes / peer.peak_bytes:.2f} of the memory")
