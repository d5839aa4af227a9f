"""The actor, the critic and the frozen reference: building, placing and saving them."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource, Weights
from lit_rlhf.lightning_internals import is_attached
from lit_rlhf.models.actor import Actor, Policy, Unadapted
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.folders import Files, describe, write_model
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network, check_network
from lit_rlhf.models.weights import ModelWeights
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import distinct_state
from lit_rlhf.parallel.grid import ONE_PROCESS, Grid, activate
from lit_rlhf.parallel.offload import parked
from lit_rlhf.parallel.storage import whole_folder
from lit_rlhf.parallel.strategies import grid_of
from lit_rlhf.training.lineage import Lineage

Step = TypeVar("Step", bound=Callable[..., None])


def without_autocast(step: Step) -> Step:
    """The networks choose their own precision. Lightning's autocast would reach the losses and backward passes too."""

    @wraps(step)
    def exact_step(self: "Networks", *args: Any, **kwargs: Any) -> None:
        with torch.autocast(self.grid.device.type, enabled=False):
            step(self, *args, **kwargs)

    return cast(Step, exact_step)


class Networks(LightningModule):
    """The half of `RLHFModule` that holds its models. They load in `configure_model`, not before."""

    actor: Actor

    def __init__(
        self,
        policy: ModelSource,
        critic: ModelSource | None,
        use_reference: bool,
        lora: Lora | None,
        gradient_checkpointing: bool,
        logit_chunk_tokens: int,
        compiles: bool,
    ) -> None:
        super().__init__()
        self.policy_source, self.critic_source, self.use_reference = policy, critic, use_reference
        self.lora, self.grid, self.compiles = lora, ONE_PROCESS, compiles
        self.gradient_checkpointing, self.logit_chunk_tokens = gradient_checkpointing, logit_chunk_tokens
        self.critic: Critic | None = None
        # In a list, torch does not register it, and so checkpoints leave it out.
        self._frozen: list[Policy] = []

    @property
    def reference(self) -> Policy | None:
        return self._frozen[0] if self._frozen else None

    @property
    def constant_weights(self) -> set[str]:
        """The names of those that checkpoints and snapshots may leave out: under LoRA, the base models'."""
        return {name for name, p in self.named_parameters() if not p.requires_grad} if self.lora else set()

    def check_networks(self, grid: Grid) -> None:
        """Refuse a parallel layout or adapters that do not fit the models. This loads no weights."""
        for source in dict.fromkeys(filter(None, (self.policy_source, self.critic_source))):
            check_network(source, grid, self.lora)

    def setup(self, stage: str) -> None:
        self.grid = grid_of(self.trainer)
        activate(self.grid)
        if self.grid.device.type == "cuda":  # cuDNN plans anew for each shape, and no two batches have the same
            torch.backends.cuda.enable_cudnn_sdp(False)
        if self.grid.device.type != "cpu":
            gc.collect()  # an earlier run's module and trainer hold each other, and their weights are still there
        self.check_networks(self.grid)

    def configure_model(self) -> None:
        with torch.device("cpu"):  # Lightning has made its device the default, which transformers takes as an order
            self._build_networks()

    def _build_networks(self) -> None:
        if not hasattr(self, "actor"):
            self.actor = Actor(self.policy_source, self.logit_chunk_tokens, self.grid, self.lora)
            self._make_trainable(self.actor)
        if self._is_fitting and self.use_reference and self.reference is None:
            self._frozen.append(Unadapted(self.actor) if self.lora else self._frozen_copy())
        if self._is_fitting and self.critic_source is not None and self.critic is None:
            self.critic = Critic(self.critic_source, self.grid, self.lora)
            self._make_trainable(self.critic)

    def policy_weights(self) -> Weights:
        return ModelWeights(self.actor.lm)

    def save_policy(self, folder: Path) -> None:
        """Write a folder that plain transformers loads. Every rank must call this."""
        files = self._files["actor"]
        with whole_folder(folder) as draft:
            write_model(self.actor.lm, files, draft)

    def offloaded(self) -> AbstractContextManager[None]:
        if self.grid.cpu_offload:
            return nullcontext()
        states = [state for optimizer in self.trainer.optimizers for state in optimizer.state.values()]
        weights = [tensor for network in self._networks for tensor in distinct_state(network).values()]
        return parked(weights + [moment for state in states for moment in state.values()])

    @torch.no_grad()
    def reset_reference(self) -> None:
        """Make the current policy the reference. From then on, checkpoints hold the reference too."""
        if not isinstance(self.reference, Actor):
            raise UsageError("There is no reference to reset: use_reference is false, or lora_rank is set.")
        current = distinct_state(self.actor)
        for name, tensor in distinct_state(self.reference).items():
            tensor.copy_(current[name])
        self.moved_reference = self.reference

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["reference_moved"] = hasattr(self, "moved_reference")
        checkpoint["lineage"], checkpoint["model_files"] = self._lineage().to_dict(), self._files

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._lineage().require_continues(Lineage.of(checkpoint), has_reference=self.reference is not None)
        if checkpoint.get("reference_moved") and isinstance(self.reference, Actor):
            self.moved_reference = self.reference
        if not self._is_fitting:
            built = tuple(f"{name}." for name, _ in self.named_children())
            saved = checkpoint.get("state_dict", {})
            checkpoint["state_dict"] = {name: tensor for name, tensor in saved.items() if name.startswith(built)}

    @property
    def _is_fitting(self) -> bool:
        return is_attached(self) and self.trainer.state.fn == "fit"

    @property
    def _trained(self) -> dict[str, Network]:
        return {"actor": self.actor} | ({} if self.critic is None else {"critic": self.critic})

    @property
    def _networks(self) -> list[Network]:
        return [each for each in (self.actor, self.critic, self.reference) if isinstance(each, Network)]

    @cached_property
    def _files(self) -> dict[str, Files]:
        """With these, a checkpoint can be exported where the models that it began from are gone."""
        networks = self._trained.items()
        return ranks.on_rank_zero(lambda: {name: describe(each.transformer, each.source) for name, each in networks})

    def _lineage(self) -> Lineage:
        return Lineage.of_networks(self._trained, self.lora)

    def _frozen_copy(self) -> Actor:
        reference = Actor(self.policy_source, self.logit_chunk_tokens, self.grid).requires_grad_(False)
        self._place(reference)
        return reference

    def _make_trainable(self, network: Network) -> None:
        network.train()
        if self.gradient_checkpointing:
            network.checkpoint_activations()
        self._place(network)

    def _place(self, network: Network) -> None:
        network.place(self.grid)
        if self.compiles:
            network.compile_blocks()
