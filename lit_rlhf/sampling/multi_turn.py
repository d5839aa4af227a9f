"""Episodes of several turns: a user's rollout function, or the loop that calls a run's tools."""

import asyncio
import inspect
import pickle
import traceback
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks
from lit_rlhf.plugins import load_function
from lit_rlhf.prompts.tool_column import names_of
from lit_rlhf.sampling.agent_loop import AgentLoop, Ask, EpisodeStart, Response
from lit_rlhf.sampling.chat_turns import ChatTurns
from lit_rlhf.sampling.endpoint import Endpoint
from lit_rlhf.sampling.episode import Episode, EpisodeConfig, OutOfTokens
from lit_rlhf.tools.environments import Instance
from lit_rlhf.tools.functions import Outcome, run_calls
from lit_rlhf.tools.toolbox import Toolbox
from lit_rlhf.tools.worker import Worker

_PACKAGE = str(Path(__file__).parents[1])


def load_rollout_function(given: str | Callable[..., Any]) -> Callable[..., Any]:
    function = load_function(given) if isinstance(given, str) else given
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    with suppress(TypeError):
        if is_async and inspect.signature(function).bind("episode"):
            return function
    raise UsageError("data.rollout_function must be an `async def` that takes one argument, the episode.")


class MultiTurnAgentLoop(AgentLoop):
    has_turns = True
    culprit: str

    def __init__(self, rules: EpisodeConfig) -> None:
        super().__init__(rules.encoder)
        self.rules = rules

    async def __call__(self, start: EpisodeStart, ask: Ask, held: ExitStack) -> Response:
        try:
            return await self.run(Episode(start, self.rules, ask), held)
        except BaseException as error:
            if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            # As a UsageError, it reaches every rank.
            raise UsageError(f"{self.culprit} failed on {start.prompt.origin}: {_explain(error)}") from error

    @abstractmethod
    async def run(self, episode: Episode, held: ExitStack) -> Response: ...


class FunctionAgentLoop(MultiTurnAgentLoop):
    culprit = "The rollout function"

    def __init__(self, rules: EpisodeConfig, function: Callable[..., Any], chat_turns: Callable[[], ChatTurns]) -> None:
        self.function, self.endpoint = function, Endpoint(chat_turns)
        super().__init__(replace(rules, serve=self.endpoint.open))

    async def run(self, episode: Episode, held: ExitStack) -> Response:
        with suppress(OutOfTokens):
            async with self.endpoint.serving(episode):
                if await self.function(episode) is not None:
                    raise UsageError("it must return nothing. What the rewards should get goes in episode.columns.")
        if ranks.world_size() > 1:
            pickle.dumps(episode.columns)  # if it cannot travel, that must show before the collective
        return episode.finished()


class ToolAgentLoop(MultiTurnAgentLoop):
    """The policy writes, its calls are answered, and so on until a turn calls nothing."""

    culprit = "The environment"

    def __init__(self, rules: EpisodeConfig, toolbox: Toolbox, chat_turns: ChatTurns) -> None:
        super().__init__(rules)
        self.toolbox, self.chat_turns, self.main_thread = toolbox, chat_turns, toolbox.main_thread

    async def run(self, episode: Episode, held: ExitStack) -> Response:
        if not self.toolbox.environments:
            await self._converse(episode, [], self.toolbox.worker())
            return episode.finished()
        with ExitStack() as own:
            instance = await self._reset(episode, held if self.toolbox.is_read_by_rewards else own)
            await self._converse(episode, instance.tools, instance.worker)
            response, scores = episode.finished(), await instance.scores(self.toolbox.timeout)
        sample = replace(response.sample, environment_scores=scores)
        return response._replace(
            sample=sample, environment=instance.environment if self.toolbox.is_read_by_rewards else None
        )

    async def _reset(self, episode: Episode, held: ExitStack) -> Instance:
        environments, prompt = self.toolbox.environments, episode.prompt
        pool = environments.pools[environments.name_for(prompt.columns, prompt.origin)]
        row = environments.row_of(replace(prompt, content=deepcopy(prompt.content), columns=episode.columns))
        instance, seen = await pool.reset(row, self.toolbox.timeout)
        held.callback(pool.give_back, instance)
        if seen:
            assert not isinstance(prompt.content, str)
            *earlier, last = prompt.content
            # A column such as `question` is no prompt to TRL, so there `reset` puts it into what it returns.
            is_repeated = last["content"] in seen and last["content"] in map(str, prompt.columns.values())
            episode.set_prompt(
                [*earlier, last | {"content": seen if is_repeated else last["content"] + seen}], episode.tools
            )
        return instance

    async def _converse(self, episode: Episode, methods: list[Callable[..., Any]], worker: Worker) -> None:
        shown = names_of(episode.tools or [])
        tools = {tool.__name__: tool for tool in self.toolbox.functions + methods if tool.__name__ in shown}
        with suppress(OutOfTokens):
            while True:
                turn, said = await self.chat_turns.generate(episode)
                if turn.truncated or not episode.has_turns_left or not (said.calls or said.problem):
                    return
                if said.problem:
                    outcomes = [Outcome.of_error("", "malformed", f"The tool call is malformed: {said.problem}")]
                else:
                    outcomes = await run_calls(said.calls, tools, worker, self.toolbox.timeout)
                self.toolbox.review(outcomes)
                results = [{"role": "tool", "name": each.name or "tool", "content": each.text} for each in outcomes]
                self.chat_turns.add_replies(episode, results, [each.note for each in outcomes])


def _explain(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PACKAGE)]
    if isinstance(error, UsageError) or not frames:
        return first_line(error)
    return f"{type(error).__name__} at {frames[-1].filename}, line {frames[-1].lineno}: {first_line(error)}"
