"""Requests that reach an engine one by one, and are answered as each ends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from lit_rlhf.engines.base import Completion, Engine, Request, Sampling

ABORTED = Completion((), (), "abort")
LEAST_PATIENCE = 0.1  # seconds


@dataclass
class PendingRequest:
    """A request, and where its completion goes."""

    request: Request
    sampling: Sampling
    group: int = 0  # requests of one group begin alike
    version: int = 0  # of the weights that answer it, once it has reached the engine
    completion: Future[Completion] = field(default_factory=Future)


class Dispatcher(ABC):
    """Submits requests to an engine, and sets their completions. One thread at a time drives it."""

    patience = 0.0  # seconds for which a request should wait for others, so that they share a batch
    has_work = False  # whether `advance` has more to compute, even with no new request

    @abstractmethod
    def advance(self, incoming: Sequence[PendingRequest]) -> None:
        """Take these, and work on all for a while."""

    def abort(self) -> None:  # noqa: B027
        """End every open request, with the tokens that it has or with none. The weights may then change."""

    def close(self) -> None:  # noqa: B027
        """The run is over, perhaps because the engine failed."""


class StreamingEngine(Engine):
    """An engine that takes new requests while it works on others."""

    @abstractmethod
    def dispatcher(self) -> Dispatcher:
        """Called once, after `start`."""


class BatchDispatcher(Dispatcher):
    """For any engine, through `generate`. `longest` is the most tokens that it takes in a sequence."""

    def __init__(self, engine: Engine, longest: int) -> None:
        self.engine, self.longest, self.patience = engine, longest, LEAST_PATIENCE

    def advance(self, incoming: Sequence[PendingRequest]) -> None:
        for sampling, batch in self._batches(incoming):
            start = time.perf_counter()
            completions = self.engine.generate([pending.request for pending in batch], sampling)
            # A request that misses a batch must wait it out, so the slower the batch, the longer is worth waiting.
            self.patience = max(LEAST_PATIENCE, (time.perf_counter() - start) / 2)
            for pending, completion in zip(batch, completions, strict=True):
                limit = pending.sampling.max_new_tokens
                is_over = len(completion.ids) > limit
                pending.completion.set_result(completion.cut(limit, "length") if is_over else completion)

    def _batches(self, incoming: Sequence[PendingRequest]) -> list[tuple[Sampling, list[PendingRequest]]]:
        """A batch has one limit of tokens, which is the highest of its requests'."""
        batches: list[tuple[Sampling, list[PendingRequest]]] = []
        for pending in sorted(incoming, key=lambda pending: -pending.sampling.max_new_tokens):
            for sampling, batch in batches:
                if pending.sampling is sampling or self._suits(sampling, pending):
                    batch.append(pending)
                    break
            else:
                batches.append((pending.sampling, [pending]))
        return batches

    def _suits(self, sampling: Sampling, pending: PendingRequest) -> bool:
        fits = len(pending.request.prompt) + sampling.max_new_tokens <= self.longest
        return fits and replace(pending.sampling, max_new_tokens=sampling.max_new_tokens) == sampling
