"""Whose choice of experts an iteration's passes replay."""

from dataclasses import dataclass, replace
from typing import Self

from lit_rlhf.errors import EngineError, UsageError, require_choice, warn
from lit_rlhf.host import ModelSource
from lit_rlhf.models.experts import is_mixture
from lit_rlhf.models.loading import load_config, load_skeleton
from lit_rlhf.models.network import Network
from lit_rlhf.models.routing import replay_obstacle
from lit_rlhf.parallel import ranks
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.routes import Routes

_NOT_GIVEN = (
    "routing_replay is sampler, but the engine gave no experts. Start a vLLM server with "
    "--enable-return-routed-experts, or set routing_replay to trainer."
)


@dataclass(frozen=True)
class RoutingReplay:
    mode: str

    def __post_init__(self) -> None:
        require_choice("routing_replay", self.mode, ("auto", "sampler", "trainer", "none"))

    def for_model(self, source: ModelSource, updates: int) -> Self:
        """What is possible with this policy and so many updates an iteration. It loads no weights."""
        config, is_given, off = load_config(source), self.mode != "auto", replace(self, mode="none")
        if self.mode == "none":
            return self
        if not is_mixture(config):
            if is_given:
                warn(f"routing_replay has no effect, as {config.model_type} has no experts.")
            return off
        if obstacle := replay_obstacle(load_skeleton(source)):
            if is_given:
                raise UsageError(f"routing_replay must be none for {config.model_type}, as {obstacle}.")
            warn(f"There is no routing replay for {config.model_type}, as {obstacle}.")
            return off
        if self.mode == "trainer" and updates == 1:
            warn("routing_replay trainer has no effect with one update an iteration.")
        return self

    def routes(self, actor: Network, rollout: Rollout, is_single_update: bool) -> Routes | None:
        """Every rank must call it. A single update runs on the first pass's weights, and has nothing to replay."""
        if self.mode == "none" or actor.routers is None:
            return None
        sampled = [each for each in rollout.own_experts if each is not None]
        if self.mode != "trainer" and all(ranks.gather(lambda: len(sampled) == len(rollout.own_samples))):
            return Routes(actor.routers, rollout.batch, actor.dims, sampled)
        if self.mode == "sampler":
            raise ranks.shared(EngineError(_NOT_GIVEN))
        return None if is_single_update else Routes(actor.routers, rollout.batch, actor.dims)
