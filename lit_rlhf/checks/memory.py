"""Estimates a rank's memory while it samples and while it trains.

Weights, gradients and Adam's moments are counted. Activations and caches are worked out for the longest sequences.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lit_rlhf.checks.setup import GIB, Setup
from lit_rlhf.engines import TorchEngine, VLLMEngine
from lit_rlhf.engines.torch_engine import PREFILL_TOKENS
from lit_rlhf.engines.vllm_engine import CPU_CACHE_BYTES
from lit_rlhf.engines.vllm_options import automatic_share
from lit_rlhf.models.pass_memory import FP32, PassMemory
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.models.sizing import PassSizes, largest_sizes, least_sizes, tokens_to_fill_pipeline

GPU_RUNTIME = 1.5 * GIB  # CUDA's context, NCCL's buffers and workspaces
PROCESS_RUNTIME = 0.6 * GIB  # Python with torch and transformers
_LOGIT_COPIES = 3  # in sampling: logits, log-probs and one temporary
Parts = dict[str, float]  # bytes, by what holds them


@dataclass(frozen=True)
class Estimate:
    """`sampling` and `training` are for one GPU or, on the CPU, for a node's ranks together."""

    sampling: Parts
    training: Parts
    offloaded: float  # on a node's host, beside its GPUs
    snapshots: float  # on a node's host if there is room, or else on disk
    least: float  # trained weights and their moments, which is no guess
    sizes: PassSizes  # as given, or as the run would choose them

    @property
    def peak(self) -> float:
        return max(sum(self.sampling.values()), sum(self.training.values()))


def estimate_memory(setup: Setup) -> Estimate:
    """For `Setup.of(module, data, trainer, Machine(gpu=80 * GIB))`, or one changed with `dataclasses.replace`.

    Under pipeline parallel, each figure is that of the stage where it is tightest.
    """
    on_cpu, given = setup.machine.gpu is None, (setup.micro_batch_tokens, setup.logit_chunk_tokens)
    total = setup.machine.gpu or (setup.machine.host or math.inf) / setup.ranks_per_node
    room = total - max(sum(_beside_passes(stage).values()) for stage in setup.stages)
    sizes = least_sizes([largest_sizes(_networks(stage), room, on_cpu, *given) for stage in setup.stages])
    stages = [estimate_stage(stage, sizes) for stage in setup.stages]
    return Estimate(
        sampling=max((each.sampling for each in stages), key=lambda parts: sum(parts.values()) - parts.get("vLLM", 0)),
        training=max((each.training for each in stages), key=lambda parts: sum(parts.values())),
        offloaded=max(each.offloaded for each in stages),
        snapshots=max(each.snapshots for each in stages),
        least=(min if on_cpu else max)(each.least for each in stages),  # on a CPU, the stages may share a node
        sizes=sizes,
    )


def estimate_stage(setup: Setup, sizes: PassSizes) -> Estimate:
    on_gpu, engine = setup.machine.gpu is not None, setup.engine
    state, trained = _state(setup), [_trained(setup, model) for model in filter(None, (setup.policy, setup.critic))]
    gradients = {"gradients": FP32 * max(trained)}  # one network's are freed before the other's are made
    offloads = on_gpu and setup.dims.cpu_offload
    parks = on_gpu and engine is not None and engine.offload_trainer and not offloads
    parked = {part: size for part, size in state.items() if part != "reward models"}
    resident = {} if offloads else state

    sampling = {part: size for part, size in resident.items() if not (parks and part in parked)}
    sampling |= _engine(setup)[1] | _runtime(setup)
    training = _beside_passes(setup) | _passes(setup, sizes)
    sharing = 1 if on_gpu else setup.ranks_per_node
    on_host = state | gradients if offloads else parked if parks else {}
    return Estimate(
        sampling={part: size * sharing for part, size in sampling.items() if size},
        training={part: size * sharing for part, size in training.items() if size},
        offloaded=sum(on_host.values()) * setup.ranks_per_node,
        snapshots=setup.snapshot_copies * FP32 * sum(trained) * setup.ranks_per_node,
        least=0 if offloads else 3 * FP32 * sum(trained) * sharing,
        sizes=sizes,
    )


def vllm_need(setup: Setup) -> float:
    """The least that vLLM can start in, on each of its ranks: the weights, and the cache for one sequence."""
    policy = setup.policy
    numbers = policy.parameters + setup.longest * policy.layers * policy.cache_width
    return numbers * _vllm_itemsize(setup) / (setup.engine.ranks_per_replica if setup.engine else 1)


def _beside_passes(setup: Setup) -> Parts:
    offloads = setup.machine.gpu is not None and setup.dims.cpu_offload
    return ({} if offloads else _state(setup)) | _engine(setup)[0] | _runtime(setup)


def _runtime(setup: Setup) -> Parts:
    return {"runtime": PROCESS_RUNTIME if setup.machine.gpu is None else GPU_RUNTIME}


def _state(setup: Setup) -> Parts:
    """What lasts from one iteration to the next."""
    dims = setup.dims
    frozen_bytes = dims.dtype.itemsize if dims.is_sharded else FP32
    networks = {"actor": setup.policy} | ({"critic": setup.critic} if setup.critic else {})
    state = {}
    for name, model in networks.items():
        adapters = _trained(setup, model) if setup.lora_rank else 0
        state[name] = FP32 * (_shard(setup, model) + adapters)
    state["Adam's moments"] = 2 * FP32 * sum(_trained(setup, model) for model in networks.values())
    if setup.has_reference and not setup.lora_rank:
        state["reference"] = frozen_bytes * _shard(setup, setup.policy)
    if setup.teacher:
        state["teacher"] = frozen_bytes * _shard(setup, setup.teacher)
    scorers = sum(model.parameters for model, _ in setup.reward_models)
    return state | {
        "reward models": frozen_bytes * scorers / (_shard_size(setup) * dims.tensor_size * dims.pipeline_size)
    }


def _shard_size(setup: Setup) -> int:
    return setup.dims.shard_size or setup.ranks // (setup.dims.tensor_size * setup.dims.pipeline_size)


def _shard(setup: Setup, model: ModelSize) -> float:
    """The parameters that a rank holds."""
    part, dims = setup.part_of(model), setup.dims
    unsplit = part.outer + part.experts * (dims.expert_size == 1)  # of which each rank of tensor parallel has a copy
    return (unsplit - part.borrowed + (part.parameters - unsplit) / dims.tensor_size) / _shard_size(setup)


def _trained(setup: Setup, model: ModelSize) -> float:
    adapters = setup.lora_rank * setup.part_of(model).adapters_per_rank
    return adapters / _shard_size(setup) if setup.lora_rank else _shard(setup, model)


def _networks(setup: Setup) -> list[PassMemory]:
    # `check` may plan for GPUs from a machine that has none.
    dims = replace(setup.dims, device=torch.device("cuda")) if setup.machine.gpu else setup.dims
    options = dims, setup.gradient_checkpointing, not setup.lora_rank
    return [
        PassMemory(setup.part_of(model), *options, FP32 * _trained(setup, model), setup.stage)
        for model in filter(None, (setup.policy, setup.critic))
    ]


def _passes(setup: Setup, sizes: PassSizes) -> Parts:
    """The fullest moment of any pass. Working copies count as far as they add to the other two parts' own peaks."""
    dims, itemsize, networks = setup.dims, setup.dims.dtype.itemsize, _networks(setup)
    update, rollout = (_micro_batch(setup, sizes, setup.responses / parts) for parts in (setup.updates, 1))
    peaks = [network.updating(*update) for network in networks]
    peaks += [network.evaluating(rollout.tokens, rollout.chunk_tokens) for network in networks]
    if setup.teacher:
        teacher = PassMemory(setup.part_of(setup.teacher), dims, False, False, 0)
        peaks.append(teacher.evaluating(rollout.tokens, rollout.chunk_tokens))
    for model, batch in setup.reward_models:
        scored = min(batch, math.ceil(setup.responses / setup.ranks)) * setup.longest
        peaks.append(itemsize * (scored * model.live_in_a_layer + (model.outer + 2 * model.block) * dims.is_sharded))

    gradients = max(network.gradients_on_device for network in networks)
    activations = max(each.activations(*update) for each in networks)
    activations = min(activations, max(peaks) - gradients)
    return {"gradients": gradients, "activations": activations, "working copies": max(peaks) - gradients - activations}


class _MicroBatch(NamedTuple):
    tokens: float
    chunk_tokens: float
    is_one_of_many: bool


def _micro_batch(setup: Setup, sizes: PassSizes, responses: float) -> _MicroBatch:
    """The largest that a rank gets, when all share so many responses."""
    rows, parts = math.ceil(responses / (setup.ranks // setup.dims.replica_size)), setup.dims.sequence_size
    with_logits = rows * setup.response_tokens / parts
    own = with_logits + math.ceil(rows / setup.samples_per_prompt) * setup.prompt_tokens / parts
    together = setup.samples_per_prompt if setup.engine is None else 1  # a pair is never parted
    budget: float = sizes.micro_batch_tokens
    if setup.dims.pipeline_size > 1:
        budget = min(budget, tokens_to_fill_pipeline(own * parts, setup.dims) / parts)
    tokens = min(max(budget, together * setup.longest / parts), own)
    return _MicroBatch(tokens, min(sizes.logit_chunk_tokens, with_logits), tokens < own)


def _engine(setup: Setup) -> tuple[Parts, Parts]:
    """What it holds while the trainer works, and while it samples."""
    engine, policy, gpu = setup.engine, setup.policy, setup.machine.gpu
    if isinstance(engine, VLLMEngine):
        held = {"vLLM": _vllm_share(setup, engine, gpu) * gpu if gpu else vllm_need(setup) + CPU_CACHE_BYTES}
        return {} if engine.sleep and gpu else held, held
    if not isinstance(engine, TorchEngine):
        return {}, {}
    itemsize = engine.dtype_beside(setup.dims.dtype).itemsize
    if setup.dims.is_sharded or itemsize != FP32:
        copy = itemsize * policy.parameters
    else:  # it shares the actor's weights, but for those with adapters merged in
        copy = FP32 * (policy.parameters - policy.outer) * bool(setup.lora_rank)
    rows = min(engine.batch_size(on_cpu=not gpu), math.ceil(setup.responses / setup.ranks))
    cache = itemsize * rows * setup.longest * (policy.layers + 1) * policy.cache_width
    prompt_tokens = math.ceil(rows / setup.samples_per_prompt) * setup.prompt_tokens
    prefill = itemsize * min(prompt_tokens, max(PREFILL_TOKENS, setup.prompt_tokens)) * policy.live_in_a_layer
    laid_out = FP32 * policy.parameters * (not gpu and itemsize == FP32)
    logits = _LOGIT_COPIES * FP32 * rows * policy.vocabulary
    return {"engine's copy": copy}, {
        "engine's copy": copy + laid_out,
        "KV cache": cache,
        "activations": prefill + logits,
    }


def _vllm_share(setup: Setup, engine: VLLMEngine, gpu: float) -> float:
    state, on_host = _state(setup), setup.dims.cpu_offload
    held = 0 if on_host else state["reward models"] if engine.offload_trainer else sum(state.values())
    gradients = 0 if on_host else FP32 * _trained(setup, setup.policy)
    return engine.gpu_memory_utilization or automatic_share(
        gpu, gpu - GPU_RUNTIME - held, gradient_bytes=gradients, sleep=engine.sleep
    )


def _vllm_itemsize(setup: Setup) -> int:
    name = getattr(setup.engine, "dtype_name", "auto")
    return FP32 if name == "float32" or (name == "auto" and not setup.machine.gpu) else 2
