"""Readies an engine on every rank: new weights before it samples, and memory while it does."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from lightning.pytorch import LightningModule

from lit_rlhf.engines.base import Engine
from lit_rlhf.engines.trainer_memory import TrainerMemory
from lit_rlhf.host import PolicyHost
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.rollout import Origin


class Sampler:
    def __init__(self, engine: Engine, host: PolicyHost, device: torch.device, longest: int) -> None:
        self.engine, self.host, self.device = engine, host, device
        self._offloads = engine.offload_trainer and device.type != "cpu"
        # A host of the user's may have neither `keep_policy` nor `adapter`.
        self._offloads_early = self._offloads and "keep_policy" in inspect.signature(host.offloaded).parameters
        engine.policy_adapter = getattr(host.policy_weights(), "adapter", lambda: None)()
        if isinstance(host, LightningModule):
            engine.trainer_memory = TrainerMemory.of(host, device)
        with self._trainer_offloaded():
            engine.start(host.policy_source, device, longest)

    @property
    def origin(self) -> Origin:
        return Origin(type(self.engine).__name__, self.engine.dtype)

    @contextmanager
    def ready(self, watch: Stopwatch, new_weights: bool) -> Iterator[None]:
        """Inside, the engine has the policy's weights and its memory."""
        with ExitStack() as early_offload:
            if new_weights or not self.engine.holds_weights:
                with watch("weight_sync"):
                    if self._offloads_early:  # the engine's weights wake now, and need the room of all but the policy
                        early_offload.enter_context(self._trainer_offloaded(keep_policy=True))
                    self.engine.load_weights(self.host.policy_weights())
            with watch("sampling"), early_offload.pop_all(), self._trainer_offloaded():
                ranks.gather(self.engine.wake)  # a rank without memory would leave the others waiting in the engine
                yield

    def close(self) -> None:
        """vLLM wakes in order to shut down, which on several ranks it never does."""
        with self.host.offloaded() if self._offloads and ranks.world_size() == 1 else nullcontext():
            self.engine.close()

    @contextmanager
    def _trainer_offloaded(self, **how: bool) -> Iterator[None]:
        with self.host.offloaded(**how) if self._offloads else nullcontext():
            try:
                yield
            finally:
                if not self.engine.runs_ahead:
                    self.engine.rest()  # also after an error, or the trainer would have no room to come back
