"""Runs each response as an episode that awaits its own requests, and may begin batches before they are needed."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from lit_rlhf.engines import Request, Sampling
from lit_rlhf.engines.dispatch import ABORTED, BatchDispatcher, PendingRequest, StreamingEngine
from lit_rlhf.engines.sampler import Sampler
from lit_rlhf.errors import UsageError
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import derive_seed
from lit_rlhf.sampling.agent_loop import AgentLoop, Answer, EpisodeStart, Response
from lit_rlhf.sampling.engine_driver import EngineDriver
from lit_rlhf.sampling.episode_loop import EpisodeLoop
from lit_rlhf.sampling.request_queue import Place, RequestQueue
from lit_rlhf.sampling.settings import cut_at_stop_string


@dataclass(frozen=True)
class RankBatch:
    """This rank's share of a batch. No two training batches have the same `seed`."""

    seed: int
    starts: Sequence[EpisodeStart]


@dataclass(frozen=True)
class Lookahead:
    """The training batches to begin before they are needed."""

    following: Sequence[RankBatch]
    max_staleness: int


@dataclass
class _Job:
    number: int
    version: int  # of the weights when it began, which no token of it is older than
    responses: Future[list[Response]] = field(default_factory=Future)
    running: Future[None] = field(default_factory=Future)


class Collector:
    """With an engine that runs ahead, a thread drives it all the time. Otherwise the trainer's does, while it waits.

    Every rank must make the same calls. `longest` is the most tokens that the engine takes in a sequence.
    """

    def __init__(self, sampler: Sampler, agent_loop: AgentLoop, longest: int, most_episodes: int | None = None) -> None:
        self.sampler, self.agent_loop, engine = sampler, agent_loop, sampler.engine
        self._episodes, self._queue = EpisodeLoop(), RequestQueue(most_episodes or math.inf, agent_loop.main_thread)
        self._seats = asyncio.Semaphore(most_episodes) if most_episodes else None
        streams = agent_loop.has_turns or engine.runs_ahead  # or else all requests come at once
        dispatcher = (
            engine.dispatcher() if streams and isinstance(engine, StreamingEngine) else BatchDispatcher(engine, longest)
        )
        self._driver = EngineDriver(dispatcher, self._queue, self._episodes, engine.ranks_per_replica, sampler.device)
        self._ahead: dict[int, _Job] = {}  # by the batch's seed
        self._collected: _Job | None = None
        self._numbers = count()

    @property
    def version(self) -> int:
        """The updates that the engine's weights have had."""
        return self._driver.version

    def collect(
        self, batch: RankBatch, watch: Stopwatch, version: int | None, ahead: Lookahead | None
    ) -> list[Response]:
        """The engine first takes the policy's weights, if their `version` is given. Call `release` after scoring."""
        runs_ahead = self.sampler.engine.runs_ahead
        if version is not None:
            if runs_ahead:
                with watch("sampling"):
                    ranks.gather(self._driver.stop)
            self._driver.version = version
        with self.sampler.ready(watch, new_weights=version is not None):
            job = self._collected = self._begin(batch) if ahead is None else self._keep_ahead(batch, ahead)
            self._episodes.catch_up()
            if runs_ahead:
                self._driver.start()
            responses = ranks.on_each(partial(self._await, job))
            if not runs_ahead:
                ranks.gather(self._driver.stop)  # an episode may have given up on a request
        return responses

    def release(self) -> None:
        """The environments of the last batch go to other episodes."""
        if self._collected is not None:
            self._collected.running.cancel()
            self._episodes.catch_up()

    def discard_ahead(self) -> None:
        for seed in list(self._ahead):
            self._ahead.pop(seed).running.cancel()
        self._episodes.catch_up()

    def close(self) -> None:
        self._driver.close()
        self._episodes.close()
        self.sampler.close()

    def _keep_ahead(self, batch: RankBatch, ahead: Lookahead) -> _Job:
        """The job for `batch`, with those that follow under way. A lowered bound makes earlier work useless."""
        wanted, begun = [batch, *ahead.following], self._ahead
        oldest = {each.seed: self.version + later - ahead.max_staleness for later, each in enumerate(wanted)}
        for seed in [seed for seed, job in begun.items() if job.version < oldest.get(seed, math.inf)]:
            begun.pop(seed).running.cancel()
        begun |= {each.seed: self._begin(each) for each in wanted if each.seed not in begun}
        return begun.pop(batch.seed)

    def _await(self, job: _Job) -> list[Response]:
        if self.sampler.engine.runs_ahead:
            self._queue.wait(lambda: job.responses.done() or self._driver.failure.done())
            if self._driver.failure.done():
                self._driver.failure.result()
        else:
            self._driver.run_until(job.responses.done)
        responses = job.responses.result()
        if any(math.isnan(sum(response.logprobs)) for response in responses):
            raise UsageError(
                "The policy's logits are NaN, so its weights have diverged. Lower the learning rate, "
                "or add callbacks/recommended.yaml."
            )
        return responses

    def _begin(self, batch: RankBatch) -> _Job:
        job = _Job(next(self._numbers), self.version)
        job.responses.add_done_callback(lambda _: self._queue.wake())
        job.running = asyncio.run_coroutine_threadsafe(self._run_episodes(job, batch.starts), self._episodes.loop)
        return job

    async def _run_episodes(self, job: _Job, starts: Sequence[EpisodeStart]) -> None:
        """It runs until it is cancelled, and holds what the episodes left for the rewards to read."""
        with ExitStack() as held:
            self._queue.count_episodes(len(starts))
            tasks = [
                asyncio.create_task(self._run_episode((job.number, row), each, held)) for row, each in enumerate(starts)
            ]
            for task in tasks:
                task.add_done_callback(lambda _: self._queue.count_episodes(-1))
            try:
                job.responses.set_result(await asyncio.gather(*tasks))
                await asyncio.Event().wait()
            except Exception as error:  # it is raised only if the batch is still wanted
                job.responses.set_exception(error)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_episode(self, place: Place, start: EpisodeStart, held: ExitStack) -> Response:
        async with self._seats or nullcontext():
            return await self.agent_loop(start, partial(self._ask, place, start.group), held)

    async def _ask(self, place: Place, group: int, request: Request, sampling: Sampling) -> Answer:
        """A request that new weights cut short goes on from its last token."""
        pending, written, versions = PendingRequest(request, sampling, group), ABORTED, []
        while True:
            self._queue.put(place, pending)
            more = await asyncio.wrap_future(pending.completion)
            before, written = len(written.ids), written.followed_by(more)
            if before:
                written = cut_at_stop_string(written, before, sampling, self.agent_loop.encoder.tokenizer)
            versions += [(pending.version, len(written.ids) - before)] * bool(more.ids)
            if written.finish_reason != "abort":
                return Answer(written, tuple(versions))
            seed = derive_seed(request.seed, len(written.ids), 0) if written.ids else request.seed
            rest = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(written.ids))
            pending = PendingRequest(Request(request.prompt + written.ids, seed), rest, group)
