"""Drives an engine on every rank: new weights before it samples, memory while it does, and overlap."""

import inspect
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from lightning.pytorch import LightningModule

from lit_rlhf.engines.base import Completion, Engine, Request, Sampling
from lit_rlhf.engines.trainer_memory import TrainerMemory
from lit_rlhf.errors import UsageError
from lit_rlhf.host import PolicyHost
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.rollout import Origin


class Sampler:
    def __init__(self, engine: Engine, host: PolicyHost, device: torch.device, longest: int) -> None:
        self.engine, self.host = engine, host
        self._offloads = engine.offload_trainer and device.type != "cpu"
        self._ahead: tuple[Sequence[Request], Future[list[Completion]]] | None = None
        # A host of the user's may have neither `keep_policy` nor `adapter`.
        self._parks_early = self._offloads and "keep_policy" in inspect.signature(host.offloaded).parameters
        engine.policy_adapter = getattr(host.policy_weights(), "adapter", lambda: None)()
        if isinstance(host, LightningModule):
            engine.trainer_memory = TrainerMemory.of(host, device)
        with self._room():
            engine.start(host.policy_source, device, longest)

    @property
    def origin(self) -> Origin:
        return Origin(type(self.engine).__name__, self.engine.dtype)

    @contextmanager
    def ready(self, watch: Stopwatch, new_weights: bool) -> Iterator[None]:
        """Inside, the engine has the policy's weights and its memory. Call `take_ahead` first."""
        with ExitStack() as early_room:
            if new_weights or not self.engine.holds_weights:
                with watch("weight_sync"):
                    if self._parks_early:  # the engine's weights wake now, and need the room of all but the policy
                        early_room.enter_context(self._room(keep_policy=True))
                    self.engine.load_weights(self.host.policy_weights())
            with watch("sampling"), early_room.pop_all(), self._room():
                if self.engine.ranks_per_replica > 1:  # one without room would leave its fellows waiting in the engine
                    ranks.gather(self.engine.wake)
                yield

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Every rank passes all requests, and gets the completions of its own share."""
        rows = range(len(requests))
        replicas, own = ranks.own_share(rows, self.engine.ranks_per_replica), ranks.own_share(rows)

        def sample() -> list[Completion]:
            completions = self.engine.generate([requests[row] for row in replicas], sampling)
            return _finite([done for row, done in zip(replicas, completions, strict=True) if row in own])

        return ranks.on_each(sample)

    def begin(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the next batch with the weights that the engine has now. The thread makes no collective."""
        pool = ThreadPoolExecutor(1)
        self._ahead = requests, pool.submit(self.engine.generate, ranks.own_share(requests), sampling)
        pool.shutdown(wait=False)

    def discard_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead = (), self._ahead[1]

    def take_ahead(self, requests: Sequence[Request]) -> list[Completion] | None:
        """The completions of this rank's share, if `begin` was given these requests.

        It waits until no rank is sampling, so that new weights cannot change a batch midway.
        """
        if self._ahead is None:
            return None
        begun, future = self._ahead
        if begun != requests:  # a validation comes between, or a rollback made it worthless
            ranks.gather(lambda: bool(wait([future])))
            return None
        self._ahead = None
        return ranks.on_each(lambda: _finite(future.result()))

    def close(self) -> None:
        """vLLM wakes in order to shut down, which on several ranks it never does."""
        with self.host.offloaded() if self._offloads and ranks.world_size() == 1 else nullcontext():
            self.engine.close()

    @contextmanager
    def _room(self, **how: bool) -> Iterator[None]:
        with self.host.offloaded(**how) if self._offloads else nullcontext():
            try:
                yield
            finally:
                self.engine.rest()  # also after an error, or the trainer would have no room to come back


def _finite(completions: list[Completion]) -> list[Completion]:
    if any(math.isnan(sum(completion.logprobs)) for completion in completions):
        raise UsageError(
            "The policy's logits are NaN, so its weights have diverged. Lower the learning rate, "
            "or add callbacks/recommended.yaml."
        )
    return completions
