"""Holds an estimate against the machine, and finds a change that would make the run fit."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from lit_rlhf.checks.memory import estimate_memory, vllm_need
from lit_rlhf.checks.setup import GIB, Setup
from lit_rlhf.engines import TorchEngine, VLLMEngine

_SMALL_MICRO_BATCH, _SMALL_DECODE_BATCH, _USUAL_LORA_RANK = 1024, 8, 16
_MOST_CHANGES, _MOST_RANKS, _GPUS_IN_A_NODE = 4, 4096, 8
Change = Callable[[Setup], Setup]


def gib(size: float) -> str:
    return f"{size / GIB:,.{1 if size >= 10 * GIB else 2}f} GiB"


def shortage(setup: Setup) -> str | None:
    """What does not fit, if anything."""
    machine, estimate, engine = setup.machine, estimate_memory(setup), setup.engine
    room, where = (machine.gpu, "a GPU has") if machine.gpu else (machine.host, "the machine has")
    for phase, parts in (("Training", estimate.training), ("Sampling", estimate.sampling)):
        if room and (need := sum(parts.values())) > room:
            return f"{phase} needs about {gib(need)} of memory, but {where} {gib(room)}"
    if machine.gpu and isinstance(engine, VLLMEngine) and vllm_need(setup) > (own := estimate.sampling.get("vLLM", 0)):
        return f"vLLM needs {gib(vllm_need(setup))} of memory, but its share is {gib(own)}"
    if machine.host and estimate.offloaded > machine.host:
        return f"Offloading needs about {gib(estimate.offloaded)} of host memory, but there is {gib(machine.host)}"
    return None


def is_far_too_large(setup: Setup) -> bool:
    """Whether the run fails however wrong the estimate's guesses are."""
    return estimate_memory(setup).least > setup.machine.hard_limit


def remedy(setup: Setup) -> str:
    """The fewest changes that fit, and of those the ones that cost least."""
    changes = dict(_changes(setup))
    for count in range(1, _MOST_CHANGES + 1):
        for flags in combinations(changes, count):
            if shortage(_changed(setup, [changes[flag] for flag in flags])) is None:
                if any("engine" in flag for flag in flags):  # the default one must be named to take arguments
                    flags = (f"--data.engine {type(setup.engine).__name__}", *flags)
                return f"It would fit with {' '.join(flags)}{_more_devices(setup)}."
    if setup.machine.gpu:
        return f"Use a smaller model{_more_devices(setup) or ', or more GPUs with tensor parallel for the engine'}."
    return "Use a smaller model, or GPUs: `check --device_memory 80 --trainer.devices 8` plans for eight of 80 GiB."


def _more_devices(setup: Setup) -> str:
    while setup.machine.gpu and setup.ranks < _MOST_RANKS:
        setup = replace(setup, dims=replace(setup.dims, is_sharded=True))
        if setup.ranks < _GPUS_IN_A_NODE:
            setup = replace(setup, ranks_per_node=2 * setup.ranks_per_node)
        else:
            setup = replace(setup, nodes=2 * setup.nodes)
        if shortage(setup) is None:
            return f", or this config on {setup.ranks} such GPUs"
    return ""


def _changes(setup: Setup) -> Iterator[tuple[str, Change]]:
    """Flags with their effect. Those that leave the learning as it is come first."""
    engine, on_gpu = setup.engine, setup.machine.gpu is not None
    if not setup.gradient_checkpointing:
        yield "--model.gradient_checkpointing true", lambda s: replace(s, gradient_checkpointing=True)
    if (setup.micro_batch_tokens or 0) > (tokens := _SMALL_MICRO_BATCH):
        yield f"--model.micro_batch_tokens {tokens}", lambda s: replace(s, micro_batch_tokens=tokens)
    if isinstance(engine, TorchEngine) and engine.batch_size(on_cpu=not on_gpu) > (rows := _SMALL_DECODE_BATCH):
        yield f"--data.engine.batch_responses {rows}", _engine_with(batch_responses=rows)
    if on_gpu and isinstance(engine, VLLMEngine):
        if engine.sleep and not engine.offload_trainer:
            yield "--data.engine.offload_trainer true", _engine_with(offload_trainer=True)
        if setup.ranks_per_node % (size := 2 * engine.ranks_per_replica) == 0:
            yield f"--data.engine.tensor_parallel_size {size}", _engine_with(ranks_per_replica=size)
        if engine.gpu_memory_utilization is not None:
            yield "--data.engine.gpu_memory_utilization null", _engine_with(gpu_memory_utilization=None)
    if on_gpu and setup.dims.expert_size == 1 and (size := _expert_size(setup)) > 1:
        flags = f"--trainer.strategy ShardedStrategy --trainer.strategy.expert_parallel_size {size}"
        yield flags, _dims_with(expert_size=size)
    if on_gpu and setup.dims.dtype == torch.float32:
        yield "--trainer.precision bf16-mixed", _dims_with(dtype=torch.bfloat16)
    if on_gpu and not setup.dims.cpu_offload:
        flags = "--trainer.strategy ShardedStrategy --trainer.strategy.cpu_offload true"
        yield flags, _dims_with(is_sharded=True, cpu_offload=True)
    if not setup.lora_rank:
        yield f"--model.lora_rank {_USUAL_LORA_RANK}", lambda s: replace(s, lora_rank=_USUAL_LORA_RANK)


def _expert_size(setup: Setup) -> int:
    """The largest that divides both the experts and the ranks."""
    return math.gcd(setup.policy.experts_in_a_layer or 1, setup.dims.ranks_with_a_copy(setup.ranks))


def _dims_with(**fields: Any) -> Change:
    return lambda setup: replace(setup, dims=replace(setup.dims, **fields))


def _engine_with(**attributes: Any) -> Change:
    def change(setup: Setup) -> Setup:
        engine = copy(setup.engine)
        vars(engine).update(attributes)
        return replace(setup, engine=engine)

    return change


def _changed(setup: Setup, changes: list[Change]) -> Setup:
    for change in changes:
        setup = change(setup)
    return setup
