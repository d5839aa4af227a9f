"""Real runs of `fit`: with a rollback and a resume, with too little memory, and with vLLM."""

import resource
from typing import Any
from unittest.mock import patch

import psutil
import torch
from lightning.pytorch import Callback
from torch.distributed.fsdp import FSDPModule

from benchmarks.gpu.bench import Bench, require, say
from benchmarks.gpu.models import vocabulary
from benchmarks.scripted import Scripted
from lit_rlhf import ShardedStrategy
from lit_rlhf.callbacks import Rollback
from lit_rlhf.engines import TorchEngine, VLLMEngine
from lit_rlhf.history.run import read_run
from lit_rlhf.parallel.fsdp import whole

MIB = 2**20


class Damage(Callback):
    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self.is_due = trainer.global_step == 2

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self.is_due:
            self.is_due = False
            module.actor.backbone.norm.weight.mul_(8)


def roll_back_and_resume(bench: Bench, is_sharded: bool = False) -> None:
    def fit(run: str, steps: int) -> list[dict[str, float]]:
        guards = [Damage(), Rollback("kl/ref > 1", calm=1, every_steps=1)]
        model, data = {"algorithm": "ppo", "mini_batches": 2}, {"max_new_tokens": 16, "engine": TorchEngine()}
        strategy = ShardedStrategy() if is_sharded else "auto"
        return bench.fit(run, "small", model, data, guards, max_steps=steps, checkpoint_every=2, strategy=strategy)

    broken = f"broken, sharded {is_sharded}"
    fit(broken, 5)
    resumed, unbroken = fit(broken, 7), fit(f"un{broken}", 7)
    rollbacks = [event for event in read_run(bench.folder / "runs" / broken).events if event.action == "rollback"]
    kls, gaps = [row["kl/ref"] for row in resumed], [row["kl/engine"] for row in resumed]
    drift = max(abs(a["critic/loss"] / b["critic/loss"] - 1) for a, b in zip(resumed[5:], unbroken[5:], strict=True))
    say(f"rolled back at {[event.step for event in rollbacks]}: kl/ref went from {max(kls):.2g} to {kls[-1]:.2g}")
    say(f"kl/engine is {max(gaps):.1e} at most; the resumed run's critic/loss is within {drift:.1e} of an unbroken one")
    require(len(rollbacks) == 1 and abs(kls[-1]) < 0.1, "The damage was not undone by one rollback.")
    require([row["step"] for row in resumed] == list(range(1, 8)), "The resume lost or repeated an iteration.")
    require(drift <= bench.size(0.5, 0), "The resumed run differs.")  # a GPU's sums have no fixed order


def under_fsdp2(bench: Bench) -> None:
    """On one rank, which still takes NCCL, sharded tensors and the way back from a lack of memory."""
    roll_back_and_resume(bench, is_sharded=True)
    if hasattr(FSDPModule, "reset_iter_state"):
        run_out_of_memory(bench, is_sharded=True)
    else:
        say("a lack of memory is not tried, as FSDP2 recovers from one only from torch 2.13 on")


class Cramped(Callback):
    """Leaves the updates only so many bytes more than are in use, and keeps the gradient."""

    def __init__(self, room: int | None) -> None:
        self.room = room

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if self.room and module.device.type == "cuda":
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(module.device).total_memory
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + self.room) / total)
        elif self.room:
            patch("lit_rlhf.models.onednn._takes", lambda *_: False).start()  # its errors do not name their cause
            limit = psutil.Process().memory_info().data + self.room
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        self.gradient = torch.cat([whole(parameter.grad).flatten().cpu() for parameter in module.actor.parameters()])
        self.micro_batch_tokens = module.runner.budget


def run_out_of_memory(bench: Bench, is_sharded: bool = False) -> None:
    ample, cramped, too_many = Cramped(None), Cramped(bench.size(4096, 300) * MIB), 2**17
    for run, tokens, device in (("ample", bench.size(4096, 1024), ample), ("cramped", too_many, cramped)):
        model = {"micro_batch_tokens": tokens, "logit_chunk_tokens": 256, "max_engine_kl": 1e9}
        engine = Scripted(bench.size(2400, 500), vocabulary(bench, "small"))
        data = {"engine": engine, "max_new_tokens": bench.size(4096, 1024)}
        options = {
            "max_steps": 1,
            "enable_checkpointing": False,
            "strategy": ShardedStrategy() if is_sharded else "auto",
        }
        bench.fit(f"{run}, sharded {is_sharded}", "small", model, data, [device], **options)
    gap = float((cramped.gradient - ample.gradient).norm() / ample.gradient.norm())
    say(f"micro_batch_tokens went from {too_many} to {cramped.micro_batch_tokens}; the gradient is off by {gap:.1e}")
    require(cramped.micro_batch_tokens < too_many, "The memory did not run out.")
    require(gap <= bench.size(0.05, 1e-4), "The gradient differs.")


def sample_with_vllm(bench: Bench) -> None:
    data = {"engine": VLLMEngine(), "max_new_tokens": bench.size(256, 16)}
    rows = bench.fit("vllm", "small", {"actor_lr": 1e-3}, data, max_steps=3, enable_checkpointing=False)
    last, gap = rows[-1], max(row["kl/engine"] for row in rows)
    rate = last["response/count"] * last["response/length"] / last["time/sampling"]
    say(f"{rate:,.0f} tokens/s sampled, and {last['time/weight_sync']:.2f} s to take new weights")
    say(f"kl/engine is {gap:.1e} at most, while the policy moved by a kl/ref of {last['kl/ref']:.1e}")
    require(gap < last["kl/ref"] / 2, "vLLM does not follow the trainer's weights.")
