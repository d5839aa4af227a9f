"""How the ranks divide a model and its work among them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.parallel import ranks


@dataclass(frozen=True)
class ParallelDims:
    """Neighbouring ranks split each matrix, the next ones each row of tokens, and the rest the responses.

    Each stage of a pipeline is a run of ranks that is laid out so, which keeps its heavy traffic within a node.
    FSDP2 shards over all of a stage that is not tensor parallel. Experts are laid out over the same ranks in their own
    way: neighbours hold different ones, and FSDP2 shards each over the rest.
    Asking for a mesh the first time is a collective.
    """

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: torch.dtype = torch.float32  # that models compute in; trained weights stay fp32
    is_sharded: bool = False
    tensor_size: int = 1
    sequence_size: int = 1
    shard_size: int | None = None  # ranks that FSDP2 shards one copy over; by default all that it can
    cpu_offload: bool = False
    timeout: timedelta = timedelta(hours=1)
    pipeline_size: int = 1
    expert_size: int = 1

    def __post_init__(self) -> None:
        require_positive(tensor_parallel_size=self.tensor_size, sequence_parallel_size=self.sequence_size)
        require_positive(pipeline_parallel_size=self.pipeline_size, shard_size=self.shard_size)
        require_positive(expert_parallel_size=self.expert_size)

    @property
    def model_parallel_size(self) -> int:
        """The size of a model-parallel group: neighbouring ranks of a stage that work on the same responses."""
        return self.tensor_size * self.sequence_size

    @property
    def replica_size(self) -> int:
        """The size of a data-parallel replica: a model-parallel group on each stage."""
        return self.model_parallel_size * self.pipeline_size

    @property
    def splits_models(self) -> bool:
        """Whether a model's code runs otherwise than in one process, as it does not under FSDP2 alone."""
        return self.replica_size > 1 or self.expert_size > 1

    @property
    def replicas(self) -> int:
        return ranks.world_size() // self.replica_size

    def replica_of(self, rank: int) -> int:
        return rank // self.model_parallel_size % self.replicas

    @property
    def result_ranks(self) -> range:
        """For each replica, a rank that has its results."""
        return range(ranks.world_size() - self._stage_size, ranks.world_size(), self.model_parallel_size)

    @property
    def stage(self) -> int:
        return ranks.rank() // self._stage_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pipeline_size - 1

    def require_fit(self, world_size: int) -> None:
        for option, size in (("sequence_parallel_size", self.sequence_size), ("shard_size", self.shard_size or 1)):
            if world_size % (self.pipeline_size * self.tensor_size * size):
                sizes = {"pipeline_parallel_size": self.pipeline_size, "tensor_parallel_size": self.tensor_size}
                sizes[option] = size
                layout = " × ".join(f"{name} {value}" for name, value in sizes.items() if value > 1)
                raise UsageError(f"{layout} does not divide the {world_size} ranks (devices × num_nodes).")
        if (holders := self.ranks_with_a_copy(world_size)) % self.expert_size:
            which = "devices × num_nodes" + " / pipeline_parallel_size" * (self.pipeline_size > 1)
            which = "shard_size" + " × tensor_parallel_size" * (self.tensor_size > 1) if self.shard_size else which
            raise UsageError(f"expert_parallel_size {self.expert_size} does not divide {which}, which is {holders}.")

    def ranks_with_a_copy(self, world_size: int) -> int:
        """Those that together hold a layer's weights once."""
        return self.shard_size * self.tensor_size if self.shard_size else world_size // self.pipeline_size

    def fsdp_only(self) -> "ParallelDims":
        """For a model that FSDP2 alone is to shard, over as many ranks."""
        shard_size = self.shard_size and self.shard_size * self.tensor_size * self.pipeline_size
        plain = replace(self, tensor_size=1, sequence_size=1, pipeline_size=1, expert_size=1, shard_size=shard_size)
        return plain if self.splits_models else self

    def from_stage(self, stage: int, tensor: Tensor) -> Tensor:
        """The tensor that all of that stage's ranks have, on all. Of the others' only the shape and the type count.

        Each rank passes on one slice, so the slow links between stages carry the tensor once, not once for each rank.
        """
        group, count = self._stage_group, tensor.numel()
        slices = torch.empty(group.size(), math.ceil(count / group.size()), dtype=tensor.dtype, device=self.device)
        own, whole = slices[group.rank()], slices.flatten()[:count].view(tensor.shape)
        if stage == self.stage:
            whole.copy_(tensor)
        dist.broadcast(own, group=self.pipeline_group, group_src=stage)
        if stage != self.stage:
            dist.all_gather(list(slices), own.clone(), group=group)
        return whole

    def sum_over_stages(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total, group=self.pipeline_group)
        return total

    def autocast(self) -> AbstractContextManager[Any]:
        """Around a model's forward pass. A sharded model needs none: FSDP2 casts the weights that it gathers."""
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32 and not self.is_sharded, False)

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        return _for_fsdp(self._by_weights)

    @property
    def expert_mesh(self) -> DeviceMesh:
        return self._by_experts["expert"]

    @property
    def expert_fsdp_mesh(self) -> DeviceMesh:
        """The ranks that have the same experts as this one."""
        return _for_fsdp(self._by_experts)

    @property
    def tensor_mesh(self) -> DeviceMesh:
        return self._by_weights["tensor"]

    @cached_property
    def sequence_mesh(self) -> DeviceMesh:
        groups = ranks.world_size() // self.model_parallel_size
        return self._mesh(group=groups, sequence=self.sequence_size, tensor=self.tensor_size)["sequence"]

    @cached_property
    def pipeline_group(self) -> dist.ProcessGroup:
        group = self._by_weights.get_group("stage")
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)  # NCCL's first call in a group needs all of it
        return group

    @cached_property
    def world_mesh(self) -> DeviceMesh:
        return self._mesh(world=ranks.world_size())

    @property
    def _stage_size(self) -> int:
        return ranks.world_size() // self.pipeline_size

    @cached_property
    def _stage_group(self) -> dist.ProcessGroup:
        return self._mesh(stage=self.pipeline_size, member=self._stage_size).get_group("member")

    @cached_property
    def _by_weights(self) -> DeviceMesh:
        data_size = self._stage_size // self.tensor_size
        shard_size = self.shard_size or data_size
        copies = data_size // shard_size
        return self._mesh(stage=self.pipeline_size, replicate=copies, shard=shard_size, tensor=self.tensor_size)

    @cached_property
    def _by_experts(self) -> DeviceMesh:
        holders = self.ranks_with_a_copy(ranks.world_size())
        copies, shard_size = self._stage_size // holders, holders // self.expert_size
        return self._mesh(stage=self.pipeline_size, replicate=copies, shard=shard_size, expert=self.expert_size)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # a new group does not take it from the world's
            group.set_timeout(self.timeout)
        return mesh


def _for_fsdp(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


ONE_PROCESS = ParallelDims()
_active = ONE_PROCESS


def activate(dims: ParallelDims) -> None:
    global _active
    _active = dims


def active_dims() -> ParallelDims:
    """The running module's, for models outside it. Like torch's process group, it belongs to the process."""
    return _active
