"""Drives an engine on every rank: new weights before it samples, memory while it does, and overlap."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext

import torch

from lit_rlhf.engines.base import Completion, Engine, Request, Sampling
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
        with self._room():
            engine.start(host.policy_source, device, longest)

    @property
    def origin(self) -> Origin:
        return Origin(type(self.engine).__name__, self.engine.dtype)

    @contextmanager
    def ready(self, watch: Stopwatch, new_weights: bool) -> Iterator[None]:
        """Inside, the engine has the policy's weights and its memory. Call `take_ahead` first."""
        if new_weights or not self.engine.holds_weights:
            with watch("weight_sync"):
                self.engine.load_weights(self.host.policy_weights())
        with watch("sampling"), self._room():
            if self.engine.ranks_per_replica > 1:  # one without room would leave its fellows waiting inside the engine
                ranks.gather(self.engine.wake)
            yield

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Every rank passes all requests, samples its share of them, and gets all completions."""
        together = self.engine.ranks_per_replica
        return _finite(ranks.share_out(requests, lambda share: self.engine.generate(share, sampling), together))

    def begin(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the next batch with the weights that the engine has now. The thread makes no collective."""
        pool = ThreadPoolExecutor(1)
        self._ahead = requests, pool.submit(self.engine.generate, ranks.own_share(requests), sampling)
        pool.shutdown(wait=False)

    def discard_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead = (), self._ahead[1]

    def take_ahead(self, requests: Sequence[Request]) -> list[Completion] | None:
        """Their completions, if `begin` was given these requests.

        It waits until no rank is sampling, so that new weights cannot change a batch midway.
        """
        if self._ahead is None:
            return None
        begun, future = self._ahead
        if begun != requests:  # a validation comes between, or a rollback made it worthless
            ranks.gather(lambda: bool(wait([future])))
            return None
        self._ahead = None
        return _finite(ranks.share_out(requests, lambda _: future.result()))

    def close(self) -> None:
        """vLLM wakes in order to shut down, which on several ranks it never does."""
        with self.host.offloaded() if self._offloads and ranks.world_size() == 1 else nullcontext():
            self.engine.close()

    @contextmanager
    def _room(self) -> Iterator[None]:
        with self.host.offloaded() if self._offloads else nullcontext():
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
