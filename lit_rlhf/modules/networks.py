"""The trained networks, the frozen reference and the teacher: building, placing and saving them."""

import gc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule

from lit_rlhf.errors import UsageError, warn_idle
from lit_rlhf.host import ModelSource, PolicyArgument, TextFormat, Weights
from lit_rlhf.lightning_internals import is_attached
from lit_rlhf.models.actor import Actor, Policy, Unadapted
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.expert_parallel import check_expert_parallel
from lit_rlhf.models.folders import Files, describe, write_model
from lit_rlhf.models.loaded import LoadedModel
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network, check_network
from lit_rlhf.models.processor import Processor
from lit_rlhf.models.reward_model import RewardModel
from lit_rlhf.models.weights import ModelWeights
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims, activate
from lit_rlhf.parallel.fsdp import distinct_state
from lit_rlhf.parallel.offload import offloaded_to_host
from lit_rlhf.parallel.storage import whole_folder
from lit_rlhf.parallel.strategies import dims_of
from lit_rlhf.tasks import task_of
from lit_rlhf.training.lineage import Lineage


@dataclass(frozen=True)
class NetworkOptions:
    use_reference: bool
    lora: Lora | None
    gradient_checkpointing: bool
    compiles: bool
    trust_remote_code: bool
    trains_vision_tower: bool = False


class Networks(LightningModule):
    """The half of a module that holds its models. They load in `configure_model`, not before."""

    actor: Actor
    trained_role: ClassVar[str] = "actor"  # or `reward_model`: the attribute that holds what `policy` becomes
    evaluates_with_reference: ClassVar[bool] = False

    def __init__(self, policy: PolicyArgument, tokenizer: Any, options: NetworkOptions) -> None:
        super().__init__()
        self._loaded = None if isinstance(policy, str | PathLike) else LoadedModel(policy)
        if self._loaded is not None:
            self.policy_source = self._loaded.stored(tokenizer, options.trust_remote_code)
        elif tokenizer is None:
            self.policy_source = ModelSource(str(policy), options.trust_remote_code)
        else:
            raise UsageError(f"tokenizer goes with a policy that is loaded already. {policy} brings its own.")
        self.critic_source: ModelSource | None = None
        self.teacher_source: ModelSource | None = None
        self.use_reference, self.lora, self.dims = options.use_reference, options.lora, ONE_PROCESS
        self.gradient_checkpointing, self.compiles = options.gradient_checkpointing, options.compiles
        self.trains_vision_tower = options.trains_vision_tower
        self.critic: Critic | None = None
        # In a dictionary, torch does not register them, and so checkpoints leave them out.
        self._frozen: dict[str, Any] = {}
        self._text_format: TextFormat | None = None

    @property
    def trained_network(self) -> Network:
        """The one that the run delivers."""
        return getattr(self, self.trained_role)

    @property
    def reference(self) -> Policy | None:
        return self._frozen.get("reference")

    @property
    def _teacher(self) -> Actor | None:
        return self._frozen.get("teacher")

    @property
    def constant_weights(self) -> set[str]:
        """The names of those that checkpoints and snapshots may leave out: under LoRA, the base models'."""
        return {name for name, p in self.named_parameters() if not p.requires_grad} if self.lora else set()

    def check_networks(self, dims: ParallelDims, *, world_size: int = 1) -> None:
        """Refuse a parallel layout or adapters that do not fit the models. This loads no weights."""
        for source in dict.fromkeys(filter(None, (self.policy_source, self.critic_source))):
            check_network(source, dims, self.lora)
        if self.teacher_source is not None:
            check_network(self.teacher_source, dims, None)
        if dims.expert_size > 1:
            sources = dict.fromkeys(filter(None, (self.policy_source, self.critic_source, self.teacher_source)))
            check_expert_parallel(sources, dims, world_size)

    def setup(self, stage: str) -> None:
        self.dims = dims_of(self.trainer)
        activate(self.dims)
        if self.dims.device.type == "cuda":  # cuDNN plans anew for each shape, and no two batches have the same
            torch.backends.cuda.enable_cudnn_sdp(False)
        if self.dims.device.type != "cpu":
            gc.collect()  # an earlier run's module and trainer hold each other, and their weights are still there
        self.check_networks(self.dims, world_size=ranks.world_size())
        if self.policy_source.processor is None:
            warn_idle("without images", train_vision_tower=self.trains_vision_tower or None)

    def teardown(self, stage: str) -> None:
        if self.dims.pipeline_size > 1:  # or a later module's norms would be summed over these stages
            activate(ONE_PROCESS)

    def configure_model(self) -> None:
        with torch.device("cpu"):  # Lightning has made its device the default, which transformers takes as an order
            self._build_networks()

    def _build_networks(self) -> None:
        for network in self._trained.values() if hasattr(self, self.trained_role) else ():
            if network.dims is ONE_PROCESS and is_attached(self):  # as `load_from_checkpoint` leaves it
                self._place(network)
        if not hasattr(self, self.trained_role):
            kind = Actor if self.trained_role == "actor" else RewardModel
            setattr(self, self.trained_role, kind(self.policy_source, dims=self.dims, lora=self.lora))
            if self._loaded is not None and self.lora is None:
                self._loaded.freeze_alike(self.trained_network.transformer)
            self.trained_network.watch_routers()
            self._make_trainable(self.trained_network)
        needs_reference = self._is_fitting or (is_attached(self) and self.evaluates_with_reference)
        if needs_reference and self.use_reference and self.reference is None:
            self._frozen["reference"] = Unadapted(self.actor) if self.lora else self._frozen_actor(self.policy_source)
        if self._is_fitting:
            self._build_critic()
        if is_attached(self) and self.teacher_source is not None and self._teacher is None:
            self._frozen["teacher"] = self._frozen_actor(self.teacher_source)

    def _build_critic(self) -> None:
        if self.critic_source is not None and self.critic is None:
            self.critic = Critic(self.critic_source, self.dims, self.lora)
            self._make_trainable(self.critic)
            vars(self).pop("_files", None)

    def on_fit_end(self) -> None:
        if self._loaded is not None:
            self._loaded.take_weights(self.trained_network.transformer)

    def take_text_format(self, text_format: TextFormat) -> None:
        self._text_format = text_format
        vars(self).pop("_files", None)

    def take_processor(self, processor: Processor) -> None:
        """Every network reads the images through it."""
        if hasattr(self, self.trained_role):
            if (vision := self.trained_network.vision) is None:
                raise UsageError(
                    "This module has loaded its model for text alone. Make a new one for data with images."
                )
            if vision.processor.args != processor.args:
                raise UsageError(
                    f"This module has loaded its model with the processor_args {vision.processor.args}, but the data "
                    f"has {processor.args}. Give the data the same, or make a new module."
                )
        processor.fast_paths |= getattr(self.policy_source.processor, "fast_paths", {})

        def seeing(source: ModelSource, is_trained: bool) -> ModelSource:
            return replace(source, processor=processor, trains_vision_tower=is_trained and self.trains_vision_tower)

        self.policy_source = seeing(self.policy_source, is_trained=True)
        self.critic_source = self.critic_source and seeing(self.critic_source, is_trained=True)
        self.teacher_source = self.teacher_source and seeing(self.teacher_source, is_trained=False)

    def policy_weights(self) -> Weights:
        return ModelWeights(self.actor.lm)

    def save_policy(self, folder: str | PathLike[str]) -> None:
        """Write a folder that plain transformers loads, in place of any that is there. Every rank must call this."""
        if not hasattr(self, self.trained_role):
            self.configure_model()
        files, folder = self._files[self.trained_role], Path(folder).expanduser().absolute()
        is_free = not folder.is_dir() or (folder / "config.json").exists() or not any(folder.iterdir())
        if not ranks.on_rank_zero(lambda: is_free):
            raise UsageError(
                f"{folder} holds files but no model, and saving would replace them. Choose another folder."
            )
        with whole_folder(folder) as draft:
            write_model(
                self.trained_network.transformer,
                files,
                draft,
                source=self.policy_source if self.trained_role == "actor" else None,
            )

    def offloaded(self, keep_policy: bool = False) -> AbstractContextManager[None]:
        if self.dims.cpu_offload:
            return nullcontext()
        states = [state for optimizer in self.trainer.optimizers for state in optimizer.state.values()]
        networks = [each for each in self._networks if not (keep_policy and each is self.actor)]
        weights = [tensor for network in networks for tensor in distinct_state(network).values()]
        return offloaded_to_host(weights + [moment for state in states for moment in state.values()])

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
        checkpoint["task"], checkpoint["reference_moved"] = task_of(self), hasattr(self, "moved_reference")
        checkpoint["lineage"], checkpoint["model_files"] = self._lineage().to_dict(), self._files

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        lineage, task = Lineage.of(checkpoint), checkpoint.get("task", "rl")
        if task != task_of(self):
            raise UsageError(
                f"This checkpoint is of the task {task}, not {task_of(self)}. "
                "To start from its weights, export it and give that folder as the policy."
            )
        if not is_attached(self):  # in `load_from_checkpoint`
            self._build_as_saved(lineage)
            self._files = checkpoint["model_files"]
        self._lineage().require_continues(lineage, has_reference=self.reference is not None)
        if self._is_fitting:
            self._lineage().require_same_processor(lineage)
        if checkpoint.get("reference_moved") and isinstance(self.reference, Actor):
            self.moved_reference = self.reference
        if not self._is_fitting:
            built = tuple(f"{name}." for name, _ in self.named_children())
            saved = checkpoint.get("state_dict", {})
            checkpoint["state_dict"] = {name: tensor for name, tensor in saved.items() if name.startswith(built)}

    def _build_as_saved(self, lineage: Lineage) -> None:
        """Without a trainer, there is no data to say whether the run had images."""
        if lineage.vision is not None and self.policy_source.processor is None:
            if hasattr(self, self.trained_role):  # Lightning's own loader has built it for text already
                delattr(self, self.trained_role)
            self.take_processor(Processor(self.policy_source, lineage.vision["processor_args"]))
        self.configure_model()
        if "critic" in lineage.names:
            self._build_critic()

    @property
    def _is_fitting(self) -> bool:
        return is_attached(self) and self.trainer.state.fn == "fit"

    @property
    def _trained(self) -> dict[str, Network]:
        return {self.trained_role: self.trained_network} | ({} if self.critic is None else {"critic": self.critic})

    @property
    def _networks(self) -> list[Network]:
        return [
            each for each in (self.trained_network, self.critic, *self._frozen.values()) if isinstance(each, Network)
        ]

    @cached_property
    def _files(self) -> dict[str, Files]:
        """With these, a checkpoint can be exported where the models that it began from are gone."""
        networks, text = self._trained.items(), self._text_format
        return ranks.on_rank_zero(
            lambda: {name: describe(each.transformer, each.source, text) for name, each in networks}
        )

    def _lineage(self) -> Lineage:
        return Lineage.of_networks(self._trained, self.lora)

    def _frozen_actor(self, source: ModelSource) -> Actor:
        actor = Actor(source, dims=self.dims).requires_grad_(False)
        self._place(actor)
        return actor

    def _make_trainable(self, network: Network) -> None:
        network.train()
        if self.gradient_checkpointing:
            network.checkpoint_activations()
        self._place(network)

    def _place(self, network: Network) -> None:
        network.place(self.dims)
        if self.compiles:
            network.compile_blocks()
