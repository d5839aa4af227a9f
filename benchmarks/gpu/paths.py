"""Each path that only a GPU takes, against transformers' plain fp32 pass over one sequence at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu.bench import Bench, require, say
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.layout import Sequences
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.fsdp import whole
from lit_rlhf.parallel.stopwatch import Stopwatch
from tests.flash import flash_on_cpu

TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.05, 0.1)}  # a log-prob in nats; the gradient's norm


@dataclass(frozen=True)
class Path:
    model: str = "small"
    dtype: torch.dtype = torch.bfloat16
    takes_flash: bool = True
    is_packed: bool = True
    checkpoints: bool = False
    is_sharded: bool = False
    compiles: bool = False


PATHS = {
    "fp32, in blocks": Path(dtype=torch.float32, takes_flash=False),
    "bf16, padded rows": Path(takes_flash=False, is_packed=False),
    "bf16, in blocks": Path(takes_flash=False),
    "bf16, flash": Path(),
    "bf16, flash, sliding window": Path(model="windowed"),
    "bf16, flash, checkpointing": Path(checkpoints=True),
    "bf16, flash, FSDP2": Path(is_sharded=True),
}


def compare_paths(bench: Bench) -> None:
    dist.init_process_group(bench.size("nccl", "gloo"), store=dist.HashStore(), rank=0, world_size=1)
    failed = [name for name, path in PATHS.items() if not _agrees(bench, name, path)]
    dist.destroy_process_group()
    require(not failed, f"These differ from the plain pass: {'; '.join(failed)}.")


def compare_compiled(bench: Bench) -> None:
    require(_agrees(bench, "bf16, flash, compiled", Path(compiles=True)), "It differs from the plain pass.")


def _agrees(bench: Bench, name: str, path: Path) -> bool:
    sequences = _two_groups(bench.size(1024, 48))
    weights = torch.linspace(-1, 2, len(sequences.responses), device=bench.device)
    expected_logprobs, expected = _plain(bench, path, sequences, weights)
    try:
        with nullcontext() if bench.on_gpu or not path.takes_flash else flash_on_cpu():
            logprobs, gradient, seconds = _ours(bench, path, sequences, weights)
    except Exception as error:
        say(f"{name:<30}{type(error).__name__}: {error}")
        return False
    gaps = float((logprobs - expected_logprobs).abs().max()), float((gradient - expected).norm() / expected.norm())
    rate = sequences.packed_tokens / seconds
    say(f"{name:<30}log-probs off by {gaps[0]:.1e}, gradient by {gaps[1]:.1e}{rate:12,.0f} tokens/s")
    return all(gap <= tolerance for gap, tolerance in zip(gaps, TOLERANCES[path.dtype], strict=True))


def _two_groups(longest: int) -> Sequences:
    def tokens(count: int) -> tuple[int, ...]:
        return tuple(torch.randint(3, 1000, (count,), generator=stream).tolist())

    stream = torch.Generator().manual_seed(0)
    first, second = tokens(longest // 5), tokens(longest // 2)
    responses = tuple(tokens(max(longest * eighths // 8, 1)) for eighths in (8, 3, 0, 5, 1, 7, 2, 6))
    return Sequences((first,) * 4 + (second,) * 4, responses, longest)


def _plain(bench: Bench, path: Path, sequences: Sequences, weights: Tensor) -> tuple[Tensor, Tensor]:
    model = AutoModelForCausalLM.from_pretrained(bench.model(path.model), dtype=torch.float32).to(bench.device)
    logprobs = torch.zeros(len(weights), sequences.width, device=bench.device)
    for row, (prompt, response) in enumerate(zip(sequences.prompts, sequences.responses, strict=True)):
        ids = torch.tensor([*prompt, *response], device=bench.device)
        logits = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        chosen = logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]
        (weights[row] * chosen.sum()).backward()
        logprobs[row, : len(response)] = chosen.detach()
    return logprobs, _gradient(model)


def _ours(bench: Bench, path: Path, sequences: Sequences, weights: Tensor) -> tuple[Tensor, Tensor, float]:
    dims = ParallelDims(bench.device, path.dtype, path.is_sharded)
    actor = Actor(ModelSource(bench.model(path.model)), bench.size(1024, 64), dims).train()
    if path.checkpoints:
        actor.checkpoint_activations()
    actor.place(dims)
    if path.takes_flash and not actor.packing.flash_heads:
        raise RuntimeError("flash attention failed its probe")
    if not path.takes_flash:
        actor.packing = replace(actor.packing, flash_heads=frozenset())
    if not path.is_packed:
        actor.packing = replace(actor.packing, longest=0)
    if path.compiles:
        actor.compile_blocks()
    for is_warm in (False, True):
        actor.zero_grad()
        watch = Stopwatch(bench.device)
        with watch("pass"), _no_waiting() if is_warm and bench.on_gpu and path.takes_flash else nullcontext():
            logprobs = actor(sequences).logprobs
            (weights[:, None] * logprobs).sum().backward()
    return logprobs.detach(), _gradient(actor.lm), watch.seconds["pass"]


def _gradient(model: torch.nn.Module) -> Tensor:
    return torch.cat([whole(parameter.grad).flatten() for _, parameter in sorted(model.named_parameters())])


@contextmanager
def _no_waiting() -> Iterator[None]:
    """In here, it is an error for the host to wait for the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
