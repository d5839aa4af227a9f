"""What a run's networks began from, which a resume and an export must agree with."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network
from lit_rlhf.models.processor import Processor

OPTIONS = {"actor": "model.policy", "critic": "model.critic", "reward_model": "model.policy"}


@dataclass(frozen=True)
class Lineage:
    """The dictionaries are by network: `actor` or `reward_model`, and `critic` if there is one."""

    names: dict[str, str]
    fingerprints: dict[str, int]
    lora: Lora | None
    vision: dict[str, Any] | None = None  # in a run with images: processor_args and train_vision_tower

    @classmethod
    def of_networks(cls, networks: Mapping[str, Network], lora: Lora | None) -> Self:
        names = {role: network.source.lasting_name for role, network in networks.items()}
        source = next(iter(networks.values())).source
        vision = source.processor and {
            "processor_args": source.processor.args,
            "train_vision_tower": source.trains_vision_tower,
        }
        return cls(names, {role: network.fingerprint for role, network in networks.items()}, lora, vision)

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Self:
        if "lineage" not in checkpoint:
            raise UsageError("This checkpoint is not of one of lit-rlhf's modules.")
        saved = checkpoint["lineage"]
        return cls(saved["names"], saved["fingerprints"], saved["lora"] and Lora(**saved["lora"]), saved.get("vision"))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def as_trained(self, source: ModelSource) -> ModelSource:
        """With the run's vision tower, where it had one."""
        if self.vision is None:
            return source
        processor = Processor(source, self.vision["processor_args"])
        return replace(source, processor=processor, trains_vision_tower=self.vision["train_vision_tower"])

    def options(self) -> dict[str, Any]:
        """Those that build the same networks, for a checkpoint that lacks the module's arguments."""
        lora = {f"lora_{name}": value for name, value in asdict(self.lora).items()} if self.lora else {}
        policy, critic = self.names["actor"], self.names.get("critic")
        algorithm = {"algorithm": "grpo"} if critic is None else {"critic": None if critic == policy else critic}
        return {"policy": policy} | algorithm | lora

    def require_same_processor(self, saved: "Lineage") -> None:
        """For a resume, since a checkpoint stores prompts with their images' tokens."""
        if saved.vision and self.vision:
            before, now = saved.vision["processor_args"], self.vision["processor_args"]
            if before != now:
                raise UsageError(
                    f"data.processor_args was {before} in this run, and cannot change to {now}. "
                    "Export it, and begin a new run from that folder."
                )

    def require_continues(self, saved: "Lineage", has_reference: bool) -> None:
        for option in ("rank", "alpha", "targets"):
            before, now = (getattr(lineage.lora, option, None) for lineage in (saved, self))
            if before != now:
                raise UsageError(f"model.lora_{option} was {before} in this run, and cannot change to {now}.")
        if saved.vision and self.vision:
            if (before := saved.vision["train_vision_tower"]) != self.vision["train_vision_tower"]:
                raise UsageError(f"model.train_vision_tower was {str(before).lower()} in this run, and cannot change.")
        elif self.vision:
            raise UsageError("This run began without images. Export it, and begin a new run from that folder.")
        if "critic" in self.names and "critic" not in saved.names:
            raise UsageError("This run has no critic to resume, so model.algorithm cannot be one that needs it.")
        for role, name in self.names.items():
            # The checkpoint overwrites all else, so then another model of the same shape would change nothing.
            is_used = self.lora is not None or (role == "actor" and has_reference)
            if self.fingerprints[role] != saved.fingerprints[role] and (is_used or name != saved.names[role]):
                raise UsageError(
                    f"This run began from {saved.names[role]}, but {OPTIONS[role]} is now {name}, "
                    "which has other weights."
                )
