"""A network's part on this rank's stage of a pipeline. The other stages' weights are blanks on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from transformers import PreTrainedModel

from lit_rlhf.models.partition import StagePartition, shadowed
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.fsdp import distinct_state, local, whole


class Stage:
    """Make it while the model still has all of its weights. Every rank must make the same calls."""

    def __init__(self, partition: StagePartition, model: PreTrainedModel, dims: ParallelDims) -> None:
        self.partition, self.dims = partition, dims
        state = distinct_state(model)
        self.blanks = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}
        self._owners = {name: partition.stage_of.get(model.get_submodule(name.rpartition(".")[0])) for name in state}
        self._embedding: Any = model.get_input_embeddings()
        self._tied_head: Any = model.get_output_embeddings() if partition.size.is_tied else None
        self._trains_embedding = self._embedding.weight.requires_grad
        self._borrowed: Tensor | None = None
        vars(model)["pipeline_stage"] = self

    @staticmethod
    def of(model: nn.Module) -> "Stage | None":
        return vars(model).get("pipeline_stage")

    @property
    def absent(self) -> set[nn.Module]:
        """The modules whose own weights this rank does not hold. A tied head's are the first stage's."""
        return {
            part
            for part, stage in self.partition.stage_of.items()
            if stage != self.dims.stage or part is self._tied_head
        }

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in self.partition.layers if self.partition.stage_of[layer] == self.dims.stage]

    def spread(self, tensor: Tensor, name: str) -> Tensor:
        """On every stage, what the one that holds the weight of this name has in `tensor`. The others give a blank."""
        owner = self._owners[name]
        return tensor if owner is None else self.dims.from_stage(owner, tensor)

    @contextmanager
    def running(self, incoming: Tensor | None) -> Iterator[None]:
        """Around the model's forward pass."""
        weight = None if self._borrowed is None else self._borrowed.to(self.dims.dtype)
        with (
            self.partition.running(self.dims.stage, incoming),
            nullcontext() if weight is None else shadowed(self._tied_head, weight=weight),
        ):
            yield

    @contextmanager
    def sharing_tied_head(self, learns: bool) -> Iterator[None]:
        """Around all micro-batches. The last stage borrows the embedding, and gives back a gradient.

        So the weight has one owner, and no optimizer, checkpoint or rollback has a copy to keep equal.
        """
        dims, learns = self.dims, learns and self._trains_embedding
        if self._tied_head is None or not (dims.is_first_stage or dims.is_last_stage):
            yield
            return
        weight, group, last = self._embedding.weight, dims.pipeline_group, dims.pipeline_size - 1
        if dims.is_first_stage:
            dist.send(whole(weight.detach()).to(dims.dtype).contiguous(), group=group, group_dst=last)
            yield
            if learns:
                _add_mean_gradient(weight, self._receive(last, torch.float32))
            return
        borrowed = self._receive(0, dims.dtype)
        self._borrowed = borrowed = nn.Parameter(borrowed.float()) if learns else borrowed
        try:
            yield
        finally:
            self._borrowed = None
        if learns:
            dist.send(torch.zeros_like(borrowed) if borrowed.grad is None else borrowed.grad, group=group, group_dst=0)

    def _receive(self, stage: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(self._embedding.weight.shape, dtype=dtype, device=self.dims.device)
        dist.recv(tensor, group=self.dims.pipeline_group, group_src=stage)
        return tensor


def _add_mean_gradient(weight: DTensor, gradient: Tensor) -> None:
    """Over the ranks that shard the weight, as FSDP2 takes it."""
    mesh = weight.device_mesh
    parts = DTensor.from_local(gradient.div_(mesh.size()), mesh, [Partial()] * mesh.ndim)
    own = local(parts.redistribute(placements=weight.placements))
    if weight.grad is not None:  # or else the pass has run out of memory
        local(weight.grad).add_(own.to(weight.grad.device))
