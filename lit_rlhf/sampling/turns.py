"""Runs a rollout function on many episodes, and has the engine take each turn of them all as one batch."""

import asyncio
import inspect
import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any

from lit_rlhf.engines import Completion, Request, Sampling
from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks
from lit_rlhf.plugins import load_function
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt, Sample
from lit_rlhf.sampling import episode as episode_module
from lit_rlhf.sampling.episode import Episode, OutOfTokens

Generate = Callable[[Sequence[Request], Sampling], list[Completion]]
Question = tuple[Request, Sampling]
Response = tuple[Sample, Sequence[float]]  # with each token's log-prob in the engine

PATIENCE_SECONDS = 2.0  # in which no episode asks or ends, before the engine starts without the slow ones
_CLOSING_SECONDS = 5.0


def load_rollout_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    function = load_function(given) if isinstance(given, str) else given
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    with suppress(TypeError):
        if is_async and inspect.signature(function).bind("episode"):
            return function
    raise UsageError("data.rollout_function must be an `async def` that takes one argument, the episode.")


class Turns:
    """A rank runs the function on its share of the episodes, so that each tool is called once.

    All ranks pool what their episodes ask of the engine, and so make the same collective calls, however many
    turns their own episodes take. `longest` is the most tokens that the engine takes in a sequence.
    """

    def __init__(self, function: Callable[..., Any], encoder: PromptEncoder, generate: Generate, longest: int) -> None:
        self.function, self.encoder, self.generate, self.longest = function, encoder, generate, longest
        # One event loop for the run, as a tool's client may be bound to it. In a thread, so that tools go on while
        # the engine works, and since a notebook has a loop of its own.
        runner, self._closing = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        self._loop, self._thread = runner.get_loop(), Thread(target=self._serve, args=[runner], daemon=True)
        self._thread.start()

    def __call__(self, starts: Sequence[tuple[Prompt, int]], sampling: Sampling) -> list[Response]:
        """Every rank passes each response's prompt and seed, and gets the responses of its own share."""
        share = ranks.own_share(starts)
        episodes = _Episodes(self.function, [partial(Episode, *start, sampling, self.encoder) for start in share])
        answers: Sequence[Completion] = ()

        def advance() -> list[Question]:
            return asyncio.run_coroutine_threadsafe(episodes.advance(answers), self._loop).result()

        while any(asked := ranks.gather(advance)):
            first = sum(map(len, asked[: ranks.rank()]))
            answers = self._answer([question for each in asked for question in each])
            answers = answers[first : first + len(asked[ranks.rank()])]
        return episodes.responses()

    def close(self) -> None:
        """Cancel the episodes that an error left behind."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSING_SECONDS)

    def _serve(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(self._closing.wait())

    def _answer(self, questions: Sequence[Question]) -> list[Completion]:
        """An engine takes one limit of tokens for a batch. It gets the highest, and each answer is cut to its own."""
        batches: list[tuple[Sampling, list[int]]] = []
        for row in sorted(range(len(questions)), key=lambda row: -questions[row][1].max_new_tokens):
            request, wanted = questions[row]
            for sampling, rows in batches:
                fits = len(request.prompt) + sampling.max_new_tokens <= self.longest
                if fits and sampling.stop_strings == wanted.stop_strings:
                    rows.append(row)
                    break
            else:
                batches.append((wanted, [row]))
        answers: dict[int, Completion] = {}
        for sampling, rows in batches:
            own = self.generate([questions[row][0] for row in rows], sampling)
            answers |= zip(rows, ranks.join(own.copy), strict=True)
        return [_cut(answers[row], wanted.max_new_tokens) for row, (_, wanted) in enumerate(questions)]


class _Episodes:
    """One rank's episodes, as tasks. Each is busy, or waits for the engine, or has ended."""

    def __init__(self, function: Callable[..., Any], makers: Sequence[Callable[..., Episode]]) -> None:
        self._function = function
        self._episodes = [make(partial(self._ask, row)) for row, make in enumerate(makers)]
        self._tasks: list[asyncio.Task[None]] = []
        self._busy, self._changed = set(range(len(makers))), asyncio.Event()
        self._waiting: dict[int, tuple[Question, asyncio.Future[Completion]]] = {}
        self._asked: dict[int, asyncio.Future[Completion]] = {}
        self._responses: dict[int, Response] = {}
        self._error: UsageError | None = None

    async def advance(self, answers: Sequence[Completion]) -> list[Question]:
        """Hand out the answers to the last questions, and wait for the next. There are none once all have ended."""
        self._tasks = self._tasks or [asyncio.create_task(self._play(row)) for row in range(len(self._episodes))]
        for (row, future), answer in zip(self._asked.items(), answers, strict=True):
            if not future.cancelled():
                self._busy.add(row)
                future.set_result(answer)
        while self._busy and self._error is None:
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), PATIENCE_SECONDS)
            except TimeoutError:
                if self._waiting:  # the busy ones may be waiting for a lock that one of these holds
                    break
        if self._error is not None:
            raise self._error
        waiting, self._waiting = sorted(self._waiting.items()), {}
        self._asked = {row: future for row, (_, future) in waiting}
        return [question for _, (question, _) in waiting]

    def responses(self) -> list[Response]:
        return [self._responses[row] for row in range(len(self._episodes))]

    async def _ask(self, row: int, request: Request, sampling: Sampling) -> Completion:
        future = asyncio.get_running_loop().create_future()
        self._waiting[row] = (request, sampling), future
        self._pause(row)
        try:
            return await future
        except asyncio.CancelledError:  # as by the function's own time limit
            self._waiting.pop(row, None)
            if not self._tasks[row].done():
                self._busy.add(row)
            raise

    async def _play(self, row: int) -> None:
        episode = self._episodes[row]
        try:
            with suppress(OutOfTokens):
                if await self._function(episode) is not None:
                    raise UsageError("it must return nothing. What the rewards should get goes in episode.columns.")
            self._responses[row] = episode.finished()
            if ranks.world_size() > 1:
                pickle.dumps(episode.columns)  # if it cannot travel, that must show before the collective
        except BaseException as error:  # as a UsageError, it reaches every rank
            problem = f"The rollout function failed on {episode.prompt.origin}: {_explain(error)}"
            self._error = self._error or UsageError(problem)
        self._pause(row)

    def _pause(self, row: int) -> None:
        self._busy.discard(row)
        self._changed.set()


def _cut(completion: Completion, limit: int) -> Completion:
    if len(completion.ids) <= limit:
        return completion
    return replace(completion, ids=completion.ids[:limit], logprobs=completion.logprobs[:limit], finish_reason="length")


def _explain(error: BaseException) -> str:
    ours = (__file__, episode_module.__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in ours]
    if isinstance(error, UsageError) or not frames:
        return first_line(error)
    return f"{type(error).__name__} at {frames[-1].filename}, line {frames[-1].lineno}: {first_line(error)}"
