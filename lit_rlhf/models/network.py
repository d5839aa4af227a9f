"""What the actor and the critic share: a transformer that may be packed, adapted and spread over ranks."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.images import images_of
from lit_rlhf.models.call_trace import Call, CallTrace, current_pipeline_context, through_stages
from lit_rlhf.models.expert_parallel import expert_plan
from lit_rlhf.models.experts import cast_experts
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Layout, Sequences
from lit_rlhf.models.loading import backbone_of, load_config, load_skeleton
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.matmul import exact_products
from lit_rlhf.models.norms import shorten_norms
from lit_rlhf.models.onednn import restore_products, speed_up_products
from lit_rlhf.models.packing import Packing, obstacle_by_design
from lit_rlhf.models.partition import StagePartition
from lit_rlhf.models.recompute import recomputing_cheap_activations
from lit_rlhf.models.routing import Routers
from lit_rlhf.models.sequence_parallel import assemble
from lit_rlhf.models.stage import Stage
from lit_rlhf.models.tensor_parallel import check_tensor_parallel, tensor_plan
from lit_rlhf.models.vision import Vision
from lit_rlhf.models.vision_probe import probe_vision
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from lit_rlhf.parallel.fsdp import whole
from lit_rlhf.parallel.pipeline import Relay
from lit_rlhf.parallel.sharding import blocks, place, prefetch_in_order
from lit_rlhf.parallel.staging import readable


class Network(nn.Module):
    packing: Packing

    def __init__(self, source: ModelSource) -> None:
        super().__init__()
        self.source = source
        self.dims = ONE_PROCESS  # until it is placed
        self.stage: Stage | None = None  # under pipeline parallel
        self.routers: Routers | None = None  # of a mixture whose load is logged, and whose routing may be replayed
        self.vision: Vision | None = None  # in a run with images
        self._flops_done, self._recomputes_by_itself = 0.0, False

    @property
    def transformer(self) -> PreTrainedModel:
        raise NotImplementedError

    def place(self, dims: ParallelDims) -> None:
        """Move to the device, or into this rank's shards."""
        backbone = backbone_of(self.transformer)
        if dims.sequence_size > 1 and not self.packing.takes_segments:
            raise UsageError(
                f"sequence_parallel_size must be 1, as {self.source.name} cannot be packed without a mask."
            )
        self.packing = self.packing.with_flash(backbone.config, dims.device, dims.dtype)
        plan = tensor_plan(backbone) if dims.tensor_size > 1 else None
        if dims.pipeline_size == 1:
            place_model(self, dims, plan)
        else:
            partition = StagePartition(self, self.transformer, dims.pipeline_size)
            with readable(self.transformer), exact_products():
                partition.probe()
            self.stage = Stage(partition, self.transformer, dims)
            place_model(self, dims, plan, self.stage.absent)
            prefetch_in_order(self, self.stage.layers)  # type: ignore[arg-type]
        self.dims = dims

    def checkpoint_activations(self) -> None:
        if not self.transformer.supports_gradient_checkpointing:
            raise UsageError(f"{self.transformer.config.model_type} does not support gradient_checkpointing.")
        self.transformer.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": self._checkpoint_contexts}
        )
        self._recomputes_by_itself = True

    def watch_routers(self) -> None:
        """Before it is placed."""
        self.routers = Routers.of(self.transformer)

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

    def _checkpoint_contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Around a layer, and around its recomputation, by which time other passes may have run."""
        return nullcontext(), nullcontext() if self.routers is None else self.routers.again()

    @contextmanager
    def _inspecting(self, lora: Lora | None) -> Iterator[None]:
        """Probe the plain model in here. Adapters are added afterwards."""
        self.fingerprint, self.flops = _fingerprint(self.transformer), Flops.of(self.transformer)
        self._backward_cost = 1 if lora else 2  # in forward passes; frozen weights need no gradient
        with readable(self.transformer), exact_products():  # TF32's rounding would pass for a difference
            yield
            if self.source.processor is not None:
                self.vision = Vision(backbone_of(self.transformer), self.source)
                self.packing = probe_vision(self.vision, self.packing)
            if lora is not None:
                lora.attach(self.transformer)

    @contextmanager
    def _computing(self, sequences: Sequences) -> Iterator[None]:
        """Around the transformer's forward pass."""
        passes = 1 + self._backward_cost * torch.is_grad_enabled()
        self._flops_done += passes * self.flops(sequences) / self.dims.replica_size
        embedding = self.transformer.get_input_embeddings()
        adds_rows = self.dims.device.type == "cpu" and not self.dims.is_sharded and isinstance(embedding, nn.Embedding)
        is_plain = torch.is_grad_enabled() and not self._recomputes_by_itself
        with (
            nullcontext() if self.routers is None else self.routers.following(sequences, self._lay_out),
            self.dims.autocast(),
            recomputing_cheap_activations() if is_plain else nullcontext(),
            _adding_rows(embedding) if adds_rows else nullcontext(),
            nullcontext() if self.stage is None else self.stage.running(cast(Relay, current_pipeline_context()).take()),
        ):
            yield

    def _hand_on(self, layout: Layout, sequences: Sequences) -> Tensor | None:
        """Where the result is left to a later stage: run this one, and return zeros of [B, T]."""
        if self.stage is None:
            return None
        shape, context = (len(sequences.responses), sequences.width), current_pipeline_context()
        if isinstance(context, CallTrace):
            context.calls.append(Call(self.stage, self._lay_out, torch.is_grad_enabled()))
            return torch.zeros(shape, device=self.dims.device)
        if self.dims.is_last_stage:
            return None
        with self._computing(sequences):
            states = self.stage.partition.run_to_boundary(layout)
        return context.hand_on(states, shape)

    def _read_once(self, read: Callable[[Sequences], Tensor], sequences: Sequences) -> Tensor:
        """Outside the runner, with no gradient. Every rank must call it."""
        return read(sequences) if self.stage is None else through_stages(read, sequences, self.dims)

    def _lay_out(self, sequences: Sequences) -> Layout:
        mesh = self.dims.sequence_mesh if self.dims.sequence_size > 1 else None
        # A later stage's first weight is a layer's, which FSDP2 has yet to fetch and cast.
        layout = self.packing.lay_out(sequences, self.transformer, mesh, self.dims if self.stage else None)
        if self.vision is None:
            if any(map(images_of, sequences.prompts)):
                raise UsageError(f"{self.source.name} was loaded for text alone, and cannot take these images.")
            return layout
        with self.dims.autocast():
            return self.vision.add_to(layout, self.dims.dtype)

    def _by_response(self, flat: Tensor, layout: Layout, sequences: Sequences) -> Tensor:
        """One number for each token that this rank read -> [B, T]"""
        if layout.own is not None:
            flat = assemble(flat, layout.own, sum(map(len, sequences.responses)), self.dims.sequence_mesh)
        if self.vision is not None and self.source.trains_vision_tower and torch.is_grad_enabled():
            flat = flat + self.vision.zero()
        return sequences.pad(flat)


@contextmanager
def _adding_rows(embedding: nn.Embedding) -> Iterator[None]:
    """Where it has a gradient already, this pass's goes straight into that, with no copy of the whole matrix."""
    embedding.sparse = embedding.weight.grad is not None
    try:
        yield
    finally:
        embedding.sparse = False


def place_model(
    model: nn.Module,
    dims: ParallelDims,
    plan: Mapping[nn.Module, ParallelStyle] | None = None,
    absent: Collection[nn.Module] = (),
) -> None:
    """Put any model on its devices, with the fastest products there."""
    place(model, dims, plan, absent, expert_plan(model, dims))
    if dims.dtype != torch.float32 and not dims.is_sharded:  # FSDP2 casts the weights that it gathers
        cast_experts(model, dims.dtype)
    if dims.device.type == "cpu":
        speed_up_products(model)
    if dims.device.type == "cpu" and not dims.is_sharded:
        shorten_norms(model)


def check_network(source: ModelSource, dims: ParallelDims, lora: Lora | None) -> None:
    """Refuse, without loading weights, a model that cannot be split or adapted in this way."""
    if source.processor is not None:
        _check_images(source, dims)
    if dims.replica_size == 1 and lora is None:
        return
    skeleton = load_skeleton(source)
    if dims.tensor_size > 1:
        check_tensor_parallel(backbone_of(skeleton), dims.tensor_size)
    if dims.sequence_size > 1 and (obstacle := obstacle_by_design(backbone_of(skeleton))):
        raise UsageError(f"sequence_parallel_size must be 1 for {skeleton.config.model_type}, as {obstacle}.")
    if dims.pipeline_size > 1:
        StagePartition(skeleton, skeleton, dims.pipeline_size)
    if lora is not None:
        lora.peft_config(skeleton)


def _check_images(source: ModelSource, dims: ParallelDims) -> None:
    config, policy = load_config(source), load_config(source.processor.source)
    if config.model_type != policy.model_type:
        raise UsageError(
            f"{source.name} is a {config.model_type} model, so it cannot read the images of a {policy.model_type} "
            "policy. Choose one from the same family."
        )
    for option, size in {"sequence": dims.sequence_size, "pipeline": dims.pipeline_size}.items():
        if size > 1:
            raise UsageError(f"{option}_parallel_size must be 1 in a run with images.")


def _fingerprint(model: nn.Module) -> int:
    """Tells two models of one shape apart, wherever their files lie."""
    corners = [whole(parameter.detach()).flatten()[-64:].to("cpu", copy=True) for parameter in model.parameters()]
    return zlib.crc32(torch.cat(corners).numpy().tobytes())
