"""The way back from FSDP2's shards to plain tensors and numbers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from lit_rlhf.parallel.dims import active_dims
from lit_rlhf.protocols import HasConstantWeights


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. Gathering a sharded one is a collective of the ranks that hold it."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def distinct_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only. It shares the model's memory."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint or a snapshot must hold: all but the names in the model's `constant_weights`."""
    constant = model.constant_weights if isinstance(model, HasConstantWeights) else ()
    return {name: tensor for name, tensor in distinct_state(model).items() if name not in constant}


def by_layout(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """torch cannot mix plain tensors, or differently sharded ones, in one call."""
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        alike[(tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None].append(tensor)
    return list(alike.values())


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The 2-norm over all of `tensors`, the same on every rank. Under pipeline parallel, over every stage's."""
    norm, dims = get_total_norm([whole(get_total_norm(group)) for group in by_layout(tensors)]), active_dims()
    return norm if dims.pipeline_size == 1 else dims.sum_over_stages(norm.double().square()).sqrt().float()
