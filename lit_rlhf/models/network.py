"""What the actor and the critic share: a transformer that may be packed, adapted and spread over ranks."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.experts import cast_experts
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Layout, Sequences
from lit_rlhf.models.loading import backbone_of, load_skeleton
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.matmul import exact_products
from lit_rlhf.models.norms import shorten_norms
from lit_rlhf.models.onednn import restore_products, speed_up_products
from lit_rlhf.models.packing import Packing, obstacle_by_design
from lit_rlhf.models.recompute import recomputing_cheap_activations
from lit_rlhf.models.sequence_parallel import assemble
from lit_rlhf.models.tensor_parallel import check_tensor_parallel, tensor_plan
from lit_rlhf.parallel.fsdp import whole
from lit_rlhf.parallel.grid import ONE_PROCESS, Grid
from lit_rlhf.parallel.sharding import blocks, place
from lit_rlhf.parallel.staging import readable


class Network(nn.Module):
    packing: Packing

    def __init__(self, source: ModelSource) -> None:
        super().__init__()
        self.source = source
        self.grid = ONE_PROCESS  # until it is placed
        self._flops_done, self._recomputes_by_itself = 0.0, False

    @property
    def transformer(self) -> PreTrainedModel:
        raise NotImplementedError

    def place(self, grid: Grid) -> None:
        """Move to the device, or into this rank's shards."""
        backbone = backbone_of(self.transformer)
        if grid.sequence_size > 1 and not self.packing.takes_segments:
            raise UsageError(
                f"sequence_parallel_size must be 1, as {self.source.name} cannot be packed without a mask."
            )
        self.packing = self.packing.with_flash(backbone.config, grid.device, grid.dtype)
        place_model(self, grid, tensor_plan(backbone) if grid.tensor_size > 1 else None)
        self.grid = grid

    def checkpoint_activations(self) -> None:
        if not self.transformer.supports_gradient_checkpointing:
            raise UsageError(f"{self.transformer.config.model_type} does not support gradient_checkpointing.")
        self.transformer.gradient_checkpointing_enable({"use_reentrant": False})
        self._recomputes_by_itself = True

    def compile_blocks(self) -> None:
        """Block by block, so that one compilation serves all layers and FSDP2's hooks stay outside it."""
        for block in blocks(self):
            restore_products(block)
            block.forward = torch.compile(block.forward, dynamic=True)
        self._recomputes_by_itself = True

    def take_flops(self) -> float:
        """This rank's share of the arithmetic since the last call, less what was only recomputed."""
        done, self._flops_done = self._flops_done, 0.0
        return done

    @contextmanager
    def _inspecting(self, lora: Lora | None) -> Iterator[None]:
        """Probe the plain model in here. Adapters are added afterwards."""
        self.fingerprint, self.flops = _fingerprint(self.transformer), Flops.of(self.transformer)
        self._backward_cost = 1 if lora else 2  # in forward passes; frozen weights need no gradient
        with readable(self.transformer), exact_products():  # TF32's rounding would pass for a difference
            yield
            if lora is not None:
                lora.attach(self.transformer)

    @contextmanager
    def _computing(self, sequences: Sequences) -> Iterator[None]:
        """Around the transformer's forward pass."""
        passes = 1 + self._backward_cost * torch.is_grad_enabled()
        self._flops_done += passes * self.flops(sequences) / self.grid.team_size
        embedding = self.transformer.get_input_embeddings()
        adds_rows = self.grid.device.type == "cpu" and not self.grid.is_sharded and isinstance(embedding, nn.Embedding)
        is_plain = torch.is_grad_enabled() and not self._recomputes_by_itself
        with (
            self.grid.autocast(),
            recomputing_cheap_activations() if is_plain else nullcontext(),
            _adding_rows(embedding) if adds_rows else nullcontext(),
        ):
            yield

    def _lay_out(self, sequences: Sequences) -> Layout:
        mesh = self.grid.sequence_mesh if self.grid.sequence_size > 1 else None
        return self.packing.lay_out(sequences, self.transformer, mesh)

    def _by_response(self, flat: Tensor, layout: Layout, sequences: Sequences) -> Tensor:
        """One number for each token that this rank read -> [B, T]"""
        if layout.own is not None:
            flat = assemble(flat, layout.own, sum(map(len, sequences.responses)), self.grid.sequence_mesh)
        return sequences.pad(flat)


@contextmanager
def _adding_rows(embedding: nn.Embedding) -> Iterator[None]:
    """Where it has a gradient already, this pass's goes straight into that, with no copy of the whole matrix."""
    embedding.sparse = embedding.weight.grad is not None
    try:
        yield
    finally:
        embedding.sparse = False


def place_model(model: nn.Module, grid: Grid, plan: Mapping[nn.Module, ParallelStyle] | None = None) -> None:
    """Put any model on its devices, with the fastest products there."""
    place(model, grid, plan)
    if grid.dtype != torch.float32 and not grid.is_sharded:  # FSDP2 casts the weights that it gathers
        cast_experts(model, grid.dtype)
    if grid.device.type == "cpu":
        speed_up_products(model)
    if grid.device.type == "cpu" and not grid.is_sharded:
        shorten_norms(model)


def check_network(source: ModelSource, grid: Grid, lora: Lora | None) -> None:
    """Refuse, without loading weights, a model that cannot be split or adapted in this way."""
    if grid.team_size == 1 and lora is None:
        return
    skeleton = load_skeleton(source)
    if grid.tensor_size > 1:
        check_tensor_parallel(backbone_of(skeleton), grid.tensor_size)
    if grid.sequence_size > 1 and (obstacle := obstacle_by_design(backbone_of(skeleton))):
        raise UsageError(f"sequence_parallel_size must be 1 for {skeleton.config.model_type}, as {obstacle}.")
    if lora is not None:
        lora.peft_config(skeleton)


def _fingerprint(model: nn.Module) -> int:
    """Tells two models of one shape apart, wherever their files lie."""
    corners = [whole(parameter.detach()).flatten()[-64:].to("cpu", copy=True) for parameter in model.parameters()]
    return zlib.crc32(torch.cat(corners).numpy().tobytes())
