"""Sizes the micro-batch and the chunks of logits by the memory that the device has free."""

import math
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lit_rlhf.models.network import Network
from lit_rlhf.models.pass_memory import PassMemory
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.room import free_memory

_USABLE = 0.85  # of the free memory; the rest is for the allocator's gaps and the estimate's error
_FOR_LOGITS = 0.25  # of what is left for activations
_FIXED_COST_TOKENS = 1024  # a guess at how many take as long as what a pass spends on its weights, whatever its size


@dataclass(frozen=True)
class PassSizes:
    """Tokens on one rank."""

    micro_batch_tokens: int
    logit_chunk_tokens: int


SMALLEST = PassSizes(256, 32)
# Larger ones are no faster.
LARGEST_ON_CPU, LARGEST_ON_GPU = PassSizes(1024, 128), PassSizes(32768, 4096)


def size_passes(
    networks: Sequence[Network],
    gradient_checkpointing: bool,
    micro_batch_tokens: int | None,
    logit_chunk_tokens: int | None,
) -> PassSizes:
    """For the trained networks, once their weights and Adam's moments exist, but no gradient. Every rank calls it."""
    if micro_batch_tokens and logit_chunk_tokens:
        return PassSizes(micro_batch_tokens, logit_chunk_tokens)
    device = networks[0].dims.device
    passes = [_pass_memory(network, gradient_checkpointing) for network in networks]
    room = _least_over_ranks(free_bytes(device), node_shares_it=device.type == "cpu")
    sizes = largest_sizes(passes, room, device.type == "cpu", micro_batch_tokens, logit_chunk_tokens)
    return least_sizes(ranks.gather(lambda: sizes))  # stages differ, and so do uneven shards


def least_sizes(sizes: Sequence[PassSizes]) -> PassSizes:
    return PassSizes(min(each.micro_batch_tokens for each in sizes), min(each.logit_chunk_tokens for each in sizes))


def tokens_to_fill_pipeline(tokens: float, dims: ParallelDims) -> int:
    """The fastest size for the micro-batches of a replica's `tokens`.

    Stages idle while the first one goes in and the last comes out, but each one more has a fixed cost. The time
    is (tokens / size + stages − 1) × (size + fixed cost), which is least at this size.
    """
    return math.ceil(math.sqrt(tokens * _FIXED_COST_TOKENS * dims.sequence_size / (dims.pipeline_size - 1)))


def largest_sizes(
    passes: Sequence[PassMemory],
    room: float,
    on_cpu: bool,
    micro_batch_tokens: int | None,
    logit_chunk_tokens: int | None,
) -> PassSizes:
    """What fits in `room` bytes, unless it is given. Powers of two, so that equal machines give equal runs."""
    largest, usable = LARGEST_ON_CPU if on_cpu else LARGEST_ON_GPU, _USABLE * room
    spare = usable - max(each.updating(micro_batch_tokens or 0, 0) for each in passes)
    chunk = logit_chunk_tokens or _halved_until(
        lambda tokens: all(each.logits(tokens) <= _FOR_LOGITS * spare for each in passes),
        largest.logit_chunk_tokens,
        SMALLEST.logit_chunk_tokens,
    )
    micro_batch = micro_batch_tokens or _halved_until(
        lambda tokens: all(each.updating(tokens, chunk) <= usable for each in passes),
        largest.micro_batch_tokens,
        SMALLEST.micro_batch_tokens,
    )
    return PassSizes(micro_batch, chunk)


def free_bytes(device: torch.device) -> float:
    """Blocks that torch has cached count as free."""
    if device.type == "cpu":
        return free_memory()
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def _least_over_ranks(free: float, node_shares_it: bool) -> float:
    reports = ranks.gather(lambda: (socket.gethostname(), free))
    nodes = Counter(node for node, _ in reports)
    return min(free / (nodes[node] if node_shares_it else 1) for node, free in reports)


def _pass_memory(network: Network, gradient_checkpointing: bool) -> PassMemory:
    model, dims = network.transformer, network.dims
    gradients = sum(local(weight.detach()).nbytes for weight in network.parameters() if weight.requires_grad)
    trains_all = model.get_input_embeddings().weight.requires_grad
    size = (
        network.stage.partition.size.on_stage(dims.stage, dims.pipeline_size)
        if network.stage
        else ModelSize.of_model(model)
    )
    return PassMemory(size, dims, gradient_checkpointing, trains_all, gradients, dims.stage)


def _halved_until(fits: Callable[[int], bool], tokens: int, floor: int) -> int:
    while tokens > floor and not fits(tokens):
        tokens //= 2
    return tokens
