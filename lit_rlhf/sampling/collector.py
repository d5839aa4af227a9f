"""Plays each response as an episode that awaits its own requests, and may begin batches before they are needed."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from lit_rlhf.engines import Request, Sampling
from lit_rlhf.engines.feeds import ABORTED, BatchFeed, StreamingEngine, Ticket
from lit_rlhf.engines.sampler import Sampler
from lit_rlhf.errors import UsageError
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import derive_seed
from lit_rlhf.sampling.inbox import EpisodeLoop, Inbox, Place
from lit_rlhf.sampling.playing import Answer, Player, Response, Start
from lit_rlhf.sampling.pump import Pump
from lit_rlhf.sampling.settings import cut_at_stop_string


@dataclass(frozen=True)
class Order:
    """This rank's share of a batch. No two training batches have the same `seed`."""

    seed: int
    starts: Sequence[Start]


@dataclass(frozen=True)
class Ahead:
    """The training batches to begin before they are needed."""

    following: Sequence[Order]
    max_staleness: int


@dataclass
class _Job:
    number: int
    version: int  # of the weights when it began, which no token of it is older than
    responses: Future[list[Response]] = field(default_factory=Future)
    playing: Future[None] = field(default_factory=Future)


class Collector:
    """With an engine that runs ahead, a thread drives it all the time. Otherwise the trainer's does, while it waits.

    Every rank must make the same calls. `longest` is the most tokens that the engine takes in a sequence.
    """

    def __init__(self, sampler: Sampler, player: Player, longest: int, most_episodes: int | None = None) -> None:
        self.sampler, self.player, engine = sampler, player, sampler.engine
        self._episodes, self._inbox = EpisodeLoop(), Inbox(most_episodes or math.inf, player.errands)
        self._seats = asyncio.Semaphore(most_episodes) if most_episodes else None
        streams = player.has_turns or engine.runs_ahead  # or else all requests come at once
        feed = engine.feed() if streams and isinstance(engine, StreamingEngine) else BatchFeed(engine, longest)
        self._pump = Pump(feed, self._inbox, self._episodes, engine.ranks_per_replica, sampler.device)
        self._ahead: dict[int, _Job] = {}  # by the batch's seed
        self._collected: _Job | None = None
        self._numbers = count()

    @property
    def version(self) -> int:
        """The updates that the engine's weights have had."""
        return self._pump.version

    def collect(self, order: Order, watch: Stopwatch, version: int | None, ahead: Ahead | None) -> list[Response]:
        """The engine first takes the policy's weights, if their `version` is given. Call `release` after scoring."""
        runs_ahead = self.sampler.engine.runs_ahead
        if version is not None:
            if runs_ahead:
                with watch("sampling"):
                    ranks.gather(self._pump.stop)
            self._pump.version = version
        with self.sampler.ready(watch, new_weights=version is not None):
            job = self._collected = self._begin(order) if ahead is None else self._keep_ahead(order, ahead)
            self._episodes.catch_up()
            if runs_ahead:
                self._pump.start()
            responses = ranks.on_each(partial(self._await, job))
            if not runs_ahead:
                ranks.gather(self._pump.stop)  # an episode may have given up on a request
        return responses

    def release(self) -> None:
        """The environments of the last batch go to other episodes."""
        if self._collected is not None:
            self._collected.playing.cancel()
            self._episodes.catch_up()

    def discard_ahead(self) -> None:
        for seed in list(self._ahead):
            self._ahead.pop(seed).playing.cancel()
        self._episodes.catch_up()

    def close(self) -> None:
        self._pump.close()
        self._episodes.close()
        self.sampler.close()

    def _keep_ahead(self, order: Order, ahead: Ahead) -> _Job:
        """The job for `order`, with those that follow under way. A lowered bound makes earlier work useless."""
        wanted, begun = [order, *ahead.following], self._ahead
        oldest = {each.seed: self.version + later - ahead.max_staleness for later, each in enumerate(wanted)}
        for seed in [seed for seed, job in begun.items() if job.version < oldest.get(seed, math.inf)]:
            begun.pop(seed).playing.cancel()
        begun |= {each.seed: self._begin(each) for each in wanted if each.seed not in begun}
        return begun.pop(order.seed)

    def _await(self, job: _Job) -> list[Response]:
        if self.sampler.engine.runs_ahead:
            self._inbox.wait(lambda: job.responses.done() or self._pump.failure.done())
            if self._pump.failure.done():
                self._pump.failure.result()
        else:
            self._pump.run_until(job.responses.done)
        responses = job.responses.result()
        if any(math.isnan(sum(response.logprobs)) for response in responses):
            raise UsageError(
                "The policy's logits are NaN, so its weights have diverged. Lower the learning rate, "
                "or add callbacks/recommended.yaml."
            )
        return responses

    def _begin(self, order: Order) -> _Job:
        job = _Job(next(self._numbers), self.version)
        job.responses.add_done_callback(lambda _: self._inbox.wake())
        job.playing = asyncio.run_coroutine_threadsafe(self._play_all(job, order.starts), self._episodes.loop)
        return job

    async def _play_all(self, job: _Job, starts: Sequence[Start]) -> None:
        """It runs until it is cancelled, and holds what the episodes left for the rewards to read."""
        with ExitStack() as held:
            self._inbox.count_episodes(len(starts))
            tasks = [asyncio.create_task(self._play((job.number, row), each, held)) for row, each in enumerate(starts)]
            for task in tasks:
                task.add_done_callback(lambda _: self._inbox.count_episodes(-1))
            try:
                job.responses.set_result(await asyncio.gather(*tasks))
                await asyncio.Event().wait()
            except Exception as error:  # it is raised only if the batch is still wanted
                job.responses.set_exception(error)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _play(self, place: Place, start: Start, held: ExitStack) -> Response:
        async with self._seats or nullcontext():
            return await self.player(start, partial(self._ask, place, start.group), held)

    async def _ask(self, place: Place, group: int, request: Request, sampling: Sampling) -> Answer:
        """A request that new weights cut short goes on from its last token."""
        ticket, written, versions = Ticket(request, sampling, group), ABORTED, []
        while True:
            self._inbox.put(place, ticket)
            more = await asyncio.wrap_future(ticket.completion)
            before, written = len(written.ids), written.followed_by(more)
            if before:
                written = cut_at_stop_string(written, before, sampling, self.player.encoder.tokenizer)
            versions += [(ticket.version, len(written.ids) - before)] * bool(more.ids)
            if written.finish_reason != "abort":
                return Answer(written, tuple(versions))
            seed = derive_seed(request.seed, len(written.ids), 0) if written.ids else request.seed
            rest = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(written.ids))
            ticket = Ticket(Request(request.prompt + written.ids, seed), rest, group)
