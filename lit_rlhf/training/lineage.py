"""What a run's networks began from, which a resume and an export must agree with."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lit_rlhf.errors import UsageError
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network

OPTIONS = {"actor": "model.policy", "critic": "model.critic", "reward_model": "model.policy"}


@dataclass(frozen=True)
class Lineage:
    """The dictionaries are by network: `actor` or `reward_model`, and `critic` if there is one."""

    names: dict[str, str]
    fingerprints: dict[str, int]
    lora: Lora | None

    @classmethod
    def of_networks(cls, networks: Mapping[str, Network], lora: Lora | None) -> Self:
        names = {role: network.source.lasting_name for role, network in networks.items()}
        return cls(names, {role: network.fingerprint for role, network in networks.items()}, lora)

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Self:
        if "lineage" not in checkpoint:
            raise UsageError("This checkpoint is not of one of lit-rlhf's modules.")
        saved = checkpoint["lineage"]
        return cls(saved["names"], saved["fingerprints"], saved["lora"] and Lora(**saved["lora"]))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def options(self) -> dict[str, Any]:
        """Those that build the same networks, for a checkpoint that lacks the module's arguments."""
        lora = {f"lora_{name}": value for name, value in asdict(self.lora).items()} if self.lora else {}
        policy, critic = self.names["actor"], self.names.get("critic")
        algorithm = {"algorithm": "grpo"} if critic is None else {"critic": None if critic == policy else critic}
        return {"policy": policy} | algorithm | lora

    def require_continues(self, saved: "Lineage", has_reference: bool) -> None:
        for option in ("rank", "alpha", "targets"):
            before, now = (getattr(lineage.lora, option, None) for lineage in (saved, self))
            if before != now:
                raise UsageError(f"model.lora_{option} was {before} in this run, and cannot change to {now}.")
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
