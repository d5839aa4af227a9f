"""Estimates a rank's memory while it samples and while it trains.

Weights, gradients and Adam's moments are counted. Activations and caches are worked out for the longest sequences.
"""

import math
from dataclasses import dataclass

from lit_rlhf.checks.setup import GIB, Setup
from lit_rlhf.checks.sizes import ModelSize
from lit_rlhf.engines import TorchEngine, VLLMEngine
from lit_rlhf.engines.torch_engine import PREFILL_TOKENS
from lit_rlhf.engines.vllm_engine import CPU_CACHE_BYTES

FP32 = 4
GPU_RUNTIME = 1.5 * GIB  # CUDA's context, NCCL's buffers and workspaces
PROCESS_RUNTIME = 0.6 * GIB  # Python with torch and transformers
_LOGIT_COPIES = 3  # logits, log-probs and one temporary
_SCORE_BYTES = 8  # for each head and pair of tokens, eager attention saves the scores and their softmax
Parts = dict[str, float]  # bytes, by what holds them


@dataclass(frozen=True)
class Estimate:
    """`sampling` and `training` are for one GPU or, on the CPU, for a node's ranks together."""

    sampling: Parts
    training: Parts
    offloaded: float  # on a node's host, beside its GPUs
    snapshots: float  # on a node's host if there is room, or else on disk
    least: float  # trained weights and their moments, which is no guess

    @property
    def peak(self) -> float:
        return max(sum(self.sampling.values()), sum(self.training.values()))


def estimate_memory(setup: Setup) -> Estimate:
    """For `Setup.of(module, data, trainer, Machine(gpu=80 * GIB))`, or one changed with `dataclasses.replace`."""
    on_gpu, engine = setup.machine.gpu is not None, setup.engine
    state, trained = _state(setup), [_trained(setup, model) for model in filter(None, (setup.policy, setup.critic))]
    gradients = {"gradients": FP32 * max(trained)}  # one network's are freed before the other's are made
    offloads = on_gpu and setup.grid.cpu_offload
    parks = on_gpu and engine.offload_trainer and not offloads
    parked = {part: size for part, size in state.items() if part != "reward models"}
    resident = {} if offloads else state
    at_rest, at_work = _engine(setup)
    runtime = {"runtime": GPU_RUNTIME if on_gpu else PROCESS_RUNTIME}

    sampling = {part: size for part, size in resident.items() if not (parks and part in parked)} | at_work | runtime
    training = resident | ({} if offloads else gradients) | _passes(setup) | at_rest | runtime
    on_host = state | gradients if offloads else parked if parks else {}
    sharing = 1 if on_gpu else setup.ranks_per_node
    return Estimate(
        sampling={part: size * sharing for part, size in sampling.items() if size},
        training={part: size * sharing for part, size in training.items() if size},
        offloaded=sum(on_host.values()) * setup.ranks_per_node,
        snapshots=setup.snapshot_copies * FP32 * sum(trained) * setup.ranks_per_node,
        least=0 if offloads else 3 * FP32 * sum(trained) * sharing,
    )


def vllm_need(setup: Setup) -> float:
    """The least that vLLM can start in, on each of its ranks: the weights, and the cache for one sequence."""
    policy = setup.policy
    numbers = policy.parameters + setup.longest * policy.layers * policy.cache_width
    return numbers * _vllm_itemsize(setup) / setup.engine.ranks_per_replica


def _state(setup: Setup) -> Parts:
    """What lasts from one iteration to the next."""
    grid = setup.grid
    frozen_bytes = grid.dtype.itemsize if grid.is_sharded else FP32
    networks = {"actor": setup.policy} | ({"critic": setup.critic} if setup.critic else {})
    state = {}
    for name, model in networks.items():
        adapters = _trained(setup, model) if setup.lora_rank else 0
        state[name] = FP32 * (_shard(setup, model) + adapters)
    state["Adam's moments"] = 2 * FP32 * sum(_trained(setup, model) for model in networks.values())
    if setup.has_reference and not setup.lora_rank:
        state["reference"] = frozen_bytes * _shard(setup, setup.policy)
    scorers = sum(model.parameters for model, _ in setup.reward_models)
    return state | {"reward models": frozen_bytes * scorers / (_shard_size(setup) * grid.tensor_size)}


def _shard_size(setup: Setup) -> int:
    return setup.grid.shard_size or setup.ranks // setup.grid.tensor_size


def _shard(setup: Setup, model: ModelSize) -> float:
    """The parameters that a rank holds."""
    return (model.outer + (model.parameters - model.outer) / setup.grid.tensor_size) / _shard_size(setup)


def _trained(setup: Setup, model: ModelSize) -> float:
    return setup.lora_rank * model.adapters_per_rank / _shard_size(setup) if setup.lora_rank else _shard(setup, model)


def _passes(setup: Setup) -> Parts:
    """The largest of the actor's pass, the critic's, and a reward model's."""
    grid, itemsize = setup.grid, setup.grid.dtype.itemsize
    rows = math.ceil(setup.responses / setup.updates / (setup.ranks // grid.team_size))
    own = rows * setup.response_tokens + math.ceil(rows / setup.samples_per_prompt) * setup.prompt_tokens
    tokens = min(max(setup.micro_batch_tokens * grid.sequence_size, setup.longest), own) / grid.sequence_size

    passes = []
    for model in filter(None, (setup.policy, setup.critic)):
        scores = _SCORE_BYTES / itemsize * model.eager_heads * tokens  # a packed row is attended to whole
        layer = (model.saved_by_a_layer + scores) / grid.tensor_size
        saved = model.layers * model.width + layer if setup.gradient_checkpointing else model.layers * layer
        logits = _LOGIT_COPIES * FP32 * min(setup.logit_chunk_tokens, tokens) * model.vocabulary
        activations = itemsize * tokens * (saved + model.live_in_a_layer) + logits * (model is setup.policy)
        passes.append({"activations": activations, "working copies": _working_copies(setup, model)})
    for model, batch in setup.reward_models:
        tokens = min(batch, math.ceil(setup.responses / setup.ranks)) * setup.longest
        gathered = itemsize * (model.outer + 2 * model.block) * grid.is_sharded
        passes.append({"activations": itemsize * tokens * model.live_in_a_layer, "working copies": gathered})
    return max(passes, key=lambda parts: sum(parts.values()))


def _working_copies(setup: Setup, model: ModelSize) -> float:
    """Whole or cast weights, and whole gradients, that exist only during a pass."""
    grid, itemsize, trains_all = setup.grid, setup.grid.dtype.itemsize, not setup.lora_rank
    if grid.is_sharded:  # the embedding and the head, the block at work and the one fetched ahead
        gathered = model.outer + 2 * model.block / grid.tensor_size
        return gathered * (itemsize + trains_all * (itemsize + FP32))
    cast = model.outer + model.block if setup.gradient_checkpointing else model.parameters
    return itemsize * cast * (itemsize < FP32) + trains_all * 2 * FP32 * model.width * model.vocabulary


def _engine(setup: Setup) -> tuple[Parts, Parts]:
    """What it holds while the trainer works, and while it samples."""
    engine, policy, gpu = setup.engine, setup.policy, setup.machine.gpu
    if isinstance(engine, VLLMEngine):
        held = {"vLLM": engine.gpu_memory_utilization * gpu if gpu else vllm_need(setup) + CPU_CACHE_BYTES}
        return {} if engine.sleep and gpu else held, held
    if not isinstance(engine, TorchEngine):
        return {}, {}
    itemsize = engine.dtype_beside(setup.grid.dtype).itemsize
    if setup.grid.is_sharded or itemsize != FP32:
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


def _vllm_itemsize(setup: Setup) -> int:
    name = getattr(setup.engine, "dtype_name", "auto")
    return FP32 if name == "float32" or (name == "auto" and not setup.machine.gpu) else 2
