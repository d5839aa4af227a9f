"""Expert parallel: each rank computes with some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.experts import count_of, stacked_experts, takes_choices, twin_of
from lit_rlhf.models.loading import load_skeleton
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.parallel.sharding import expert_shard_dim
from lit_rlhf.parallel.token_dispatch import TokenDispatcher


class ExpertParallel(ParallelStyle):
    """For a module of transformers' stacked experts."""

    def __init__(self, dims: ParallelDims) -> None:
        self.dims = dims

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, weight in list(module.named_parameters(recurse=False)):
            own = distribute_tensor(weight.detach(), device_mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(own, weight.requires_grad))
        # FSDP2 averages a gradient over the ranks that hold the weight, which for an expert are fewer.
        factor = self.dims.tensor_size / self.dims.expert_size
        dispatcher = vars(module)["dispatcher"] = TokenDispatcher(device_mesh.get_group(), count_of(module), factor)
        module.forward = partial(_forward, module, dispatcher, self.dims)
        return module


def expert_plan(model: nn.Module, dims: ParallelDims) -> dict[nn.Module, ParallelStyle]:
    return {experts: ExpertParallel(dims) for experts in stacked_experts(model) if dims.expert_size > 1}


def check_expert_parallel(sources: Iterable[ModelSource], dims: ParallelDims, world_size: int) -> None:
    """Refuse experts that cannot be split so, without loading weights. A dense model may run beside a mixture."""
    models = list(map(load_skeleton, sources))
    if not any(map(stacked_experts, models)):
        raise UsageError(
            f"expert_parallel_size must be 1, as {models[0].config.model_type} has no experts "
            "that transformers stacks in one tensor."
        )
    for model in models:
        for experts in stacked_experts(model):
            _require_divisible(model, experts, dims, world_size)


def _require_divisible(model: PreTrainedModel, experts: nn.Module, dims: ParallelDims, world_size: int) -> None:
    kind, size, count = model.config.model_type, dims.expert_size, count_of(experts)
    weights = list(experts.parameters(recurse=False))
    is_all_stacked = len(weights) == len(experts.state_dict()) and all(len(weight) == count for weight in weights)
    if not (takes_choices(experts) and is_all_stacked):
        raise UsageError(f"expert_parallel_size must be 1 for {kind}, whose experts have code of their own.")
    if count % size:
        raise UsageError(f"expert_parallel_size {size} does not divide {kind}'s {count} experts.")
    for weight in weights:
        expert_shard_dim(weight, size, max(dims.ranks_with_a_copy(world_size) // size, 1))


@torch.compiler.disable
def _forward(
    experts: nn.Module,
    dispatcher: TokenDispatcher,
    dims: ParallelDims,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """[tokens, hidden], and each token's experts and their weights, [tokens, k]"""
    states, chosen, weights = (_own_share(each, dims) for each in (hidden_states, top_k_index, top_k_weights))
    outputs = dispatcher(states, chosen, partial(_compute, experts))
    mixed = torch.bmm(weights.to(outputs.dtype)[:, None], outputs).squeeze(1)
    if dims.tensor_size > 1:
        shape = {"shape": hidden_states.shape, "stride": (hidden_states.shape[1], 1)}
        mixed = DTensor.from_local(mixed, dims.tensor_mesh, [Shard(0)], **shape).full_tensor()  # type: ignore[arg-type]
    return mixed.clone()  # FSDP2's hook on a view would be lost if the model added to it in place


def _own_share(by_token: Tensor, dims: ParallelDims) -> Tensor:
    """The ranks of tensor parallel all have the same tokens, and each sends its run of them."""
    if dims.tensor_size == 1:
        return by_token
    return DTensor.from_local(by_token, dims.tensor_mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()


def _compute(experts: nn.Module, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    """In the model's own code, as a mixture of this rank's experts in which each token has one."""
    weights = {name: local(weight) for name, weight in experts.named_parameters(recurse=False)}
    twin = twin_of(experts, **weights, num_experts=len(next(iter(weights.values()))))
    return type(experts).forward(twin, rows, expert_of_row[:, None], rows.new_ones(len(rows), 1))
