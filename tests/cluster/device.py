"""A device that holds shapes and no numbers. It cannot be taken back, so it needs a process of its own."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from lit_rlhf.models.partition import StagePartition
from tests.parallel.launch import finish, fork

NAME = "simulated"
# A GPU has one kernel for each of these. For a device that has none, torch spells them out.
_KERNELS = ("silu_backward", "_fused_rms_norm")


class Stream:
    """A queue of work, of which only the time at which it ends is kept."""

    def __init__(self, priority=0):
        self.time = 0.0

    def wait_stream(self, other):
        self.time = max(self.time, other.time)

    wait_event = wait_stream

    def record_event(self):
        return Event().record(self)


class Event:
    time = 0.0

    def record(self, stream=None):
        self.time = (stream or BACKEND.current).time
        return self

    def synchronize(self):
        BACKEND.main.wait_event(self)


class Backend(_DummyBackendModule):
    """What FSDP2, pipelining and gradient checkpointing ask of `torch.cuda`."""

    Stream, Event = Stream, Event

    def __init__(self):
        self.main = self.current = Stream()

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def get_rng_state(self, device):
        return None

    def set_rng_state(self, state, device):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


BACKEND = Backend()


def in_own_process(function, folder, *arguments):
    """Returns what `function` does."""
    codes = finish(fork(_save_result, function, arguments, folder, log=folder / "log"), seconds=800)
    assert codes == [0], (folder / "log.0").read_text()[-3000:]
    return torch.load(folder / "result.pt", weights_only=False)


def _save_result(function, arguments, folder):
    torch.save(function(*arguments), folder / "result.pt")


@cache
def fake_device():
    _setup_privateuseone_for_python_backend(NAME, BACKEND)
    torch.library.impl("aten::scaled_dot_product_attention", "AutogradPrivateUse1", _flash_attention)
    for kernel in _KERNELS:
        torch.library.impl(f"aten::{kernel}", "PrivateUse1", _never_run)
    return torch.device(NAME, 0)


@contextmanager
def fake_cluster(dims, ranks, rank=0):
    """This process as one of so many ranks, whose collectives move nothing. Yields `dims` with the fake device."""
    dims, propagator = replace(dims, device=fake_device()), DTensor._op_dispatcher.sharding_propagator
    # DTensor learns a result's shape by running the operation on whole fake tensors, which must not be counted.
    unseen = _disable_current_modes()(propagator._propagate_tensor_meta_non_cached)
    is_static = SimpleNamespace(item=lambda: 1)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        with (
            patch.object(dist.ProcessGroup, "set_timeout"),
            # A vote by messages, which torch 2.11 does not hold.
            patch.object(PipelineStage, "_warmup_backward_result", return_value=is_static, create=True),
            patch.object(dist, "batch_isend_irecv", return_value=[]),  # it would look for the device's backend
            patch.object(propagator, "_propagate_tensor_meta_non_cached", unseen),
            patch.object(DeviceMesh, "_concatenate", _disable_current_modes()(DeviceMesh._concatenate)),
        ):
            _ = (
                dims.fsdp_mesh,
                dims.tensor_mesh,
                dims.sequence_mesh,
                dims.expert_mesh,
                dims.expert_fsdp_mesh,
            )  # of real tensors
            yield dims
    finally:
        dist.destroy_process_group()


@contextmanager
def fake_tensors():
    """As on a GPU, an operation on tensors of two devices raises. Build modules on the device, as they cannot move."""
    with (
        _FakeTensorMode(allow_non_fake_inputs=True),
        patch("torch.nn.Module.to", lambda module, *args, **kwargs: module),
        patch("torch.Tensor.pin_memory", lambda tensor, *args: tensor),
        patch("lit_rlhf.models.recompute.Tensor", FakeTensor),  # it leaves subclasses alone
        patch("lit_rlhf.models.packing.flash_obstacle", return_value=None),  # its trial needs numbers
        patch.object(
            StagePartition, "probe", lambda partition: setattr(partition, "trailing_shape", (partition.size.width,))
        ),  # likewise
        patch("lit_rlhf.parallel.token_dispatch.rows_by_rank", _even_rows),
    ):
        yield


class _FakeTensorMode(FakeTensorMode):
    avoid_device_init = True  # `torch.tensor(..., device=)` then starts on the CPU


def _even_rows(counts, ranks, total):
    return [[(total + rank) // ranks for rank in range(ranks)]] * 2


def _never_run(*arguments):
    raise NotImplementedError("The simulated device takes only fake tensors.")


def _flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """A GPU keeps no matrix of scores, as torch's fallback for an unknown device would."""
    if attn_mask is not None and attn_mask.device != query.device:
        raise RuntimeError(f"The attention mask is on {attn_mask.device}: two different devices.")
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal, scale=scale)[0]
