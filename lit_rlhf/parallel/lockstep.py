"""Brings a rank that ran out of memory in the middle of a pass back in step with the others.

They wait in a collective of FSDP2's or of the experts'. It runs the pass again on no tokens, which makes the same
collectives in the same order, and leaves out those that it has already taken part in.
"""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims

PEER_SECONDS = 30.0  # for the ranks that split the same tokens to run out of memory too


class Participant:
    """Makes collectives of its own in a pass. `Lockstep` finds it among the attributes of a module of FSDP2's."""

    lockstep: "Lockstep | None" = None

    @property
    def step(self) -> int:
        return 0 if self.lockstep is None else self.lockstep.step

    @property
    def stands_in(self) -> bool:
        return self.lockstep is not None and self.lockstep.stands_in

    def joins(self) -> bool:
        return self.lockstep is None or self.lockstep.joins()


class Lockstep:
    def __init__(self, networks: Iterable[nn.Module], dims: ParallelDims) -> None:
        """Every rank must make one."""
        self.dims, self._name = dims, ranks.on_rank_zero(lambda: uuid.uuid4().hex)
        self._roots = [network for network in networks if isinstance(network, FSDPModule)]
        self._passes = self._joined = self._to_skip = 0
        self._all_reduced: list[FSDPModule] = []
        self._is_alone = False
        self.step, self.stands_in = 0, False  # the micro-batch, and whether an empty pass stands in for it
        for part in (part for root in self._roots for part in root.modules() if isinstance(part, FSDPModule)):
            part.set_custom_all_gather(_AllGather(self))
            part.set_custom_reduce_scatter(_ReduceScatter(self))
            if dims.fsdp_mesh.ndim > 1:
                part.set_all_reduce_hook(lambda _, part=part: self._all_reduced.append(part))  # type: ignore[misc]
            for participant in (each for each in vars(part).values() if isinstance(each, Participant)):
                participant.lockstep = self

    def begin_pass(self, step: int) -> None:
        self.step = step
        self._passes, self._joined, self._all_reduced = self._passes + 1, 0, []

    def can_catch_up(self) -> bool:
        if self._roots and not hasattr(FSDPModule, "reset_iter_state"):  # which came in torch 2.13
            return False
        return self.dims.model_parallel_size == 1 or self._peers_failed_alike()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Around each empty pass of a rank that ran out of memory."""
        self.stands_in = True
        try:
            yield
        finally:
            self.stands_in = False

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Around the first of them. Its results, and all gradients so far, are worthless."""
        self._reset()
        self._to_skip = self._joined
        for part in self._all_reduced:
            part.set_requires_all_reduce(False, recurse=False)
        yield
        self._reset()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around an empty forward pass that the ranks with the other shards do not make."""
        self._is_alone = True
        yield
        self._is_alone = False

    def joins(self) -> bool:
        """Whether this rank is to take part in the collective that is due."""
        if self._is_alone:
            return False
        if self._to_skip:
            self._to_skip -= 1
            return False
        self._joined += 1
        return True

    def _reset(self) -> None:
        for root in self._roots:
            if root._get_fsdp_state()._is_root:  # or else it has never run, and has nothing to reset
                root.reset_iter_state()

    def _peers_failed_alike(self) -> bool:
        """Tensor and sequence parallel exchange activations, which an empty pass cannot stand in for."""
        dims = self.dims
        groups: list[Any] = [dims.tensor_mesh.get_group()] if dims.tensor_size > 1 else []
        groups += [dims.sequence_mesh.get_group()] if dims.sequence_size > 1 else []
        place = str([self._joined, *(group._get_sequence_number_for_group() for group in groups)])
        world_store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        store = dist.PrefixStore(f"lit_rlhf/memory/{self._name}/{self._passes}", world_store)
        store.set(str(ranks.rank()), place)
        first, deadline = ranks.rank() - ranks.rank() % dims.model_parallel_size, time.monotonic() + PEER_SECONDS
        peers = [str(rank) for rank in range(first, first + dims.model_parallel_size)]
        while not store.check(peers) and time.monotonic() < deadline:  # `wait` would lock the failure watch out
            time.sleep(0.05)
        return store.check(peers) and all(store.get(peer).decode() == place for peer in peers)


class _AllGather(DefaultAllGather):
    def __init__(self, lockstep: Lockstep) -> None:
        self.lockstep = lockstep

    def __call__(self, output_tensor: Tensor, *args: Any, **kwargs: Any) -> dist.Work | None:
        if self.lockstep.joins():
            return super().__call__(output_tensor, *args, **kwargs)
        output_tensor.zero_()  # stray NaNs could send a router out of bounds
        return None


class _ReduceScatter(DefaultReduceScatter):
    def __init__(self, lockstep: Lockstep) -> None:
        self.lockstep = lockstep

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if self.lockstep.joins() else None
