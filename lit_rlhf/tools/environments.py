"""Environments as TRL's `environment_factory` takes them: made once, reset for each episode, with methods as tools.

- Instances are made once and reused, and all blocking methods of one run in one thread.
- `reset` gets the row's columns, and text that it returns is appended to the prompt's last message. If it fails, it is
  tried on two new instances before the run saves and ends.
- The engine keeps room for a prompt of `data.max_prompt_tokens`, by default the longest row plus 2,048 tokens. A longer
  one shortens its response, and one that leaves no room is cut in the middle, each with a warning.
- `get_reward` is a reward of weight 1, named after the class, beside any others.
- A reward function can take `environments`, beside `completions`. It then runs in the trainer's process with no time
  limit, as does any batch function with `**kwargs`. Instances are kept until their batch is scored, even under
  `max_concurrent_episodes`. Stored responses cannot be scored again under such a reward, so the callbacks find causes
  from the metrics alone. `get_reward` has no such cost.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_rlhf.errors import UsageError, first_line, suggest
from lit_rlhf.plugins import load_member
from lit_rlhf.rewards.base import Reward, Verdict
from lit_rlhf.rollout import Prompt, Sample
from lit_rlhf.tools.functions import Tool, as_text
from lit_rlhf.tools.worker import Worker

Factory = Callable[[], Any]
Factories = Mapping[str, str | Factory] | str | Factory | None  # in the order that a config can save
RESET_TRIES = 3  # each with a new instance, as a sandbox or a server may fail once


@dataclass
class Instance:
    environment: Any
    worker: Worker

    @property
    def tools(self) -> list[Tool]:
        methods = inspect.getmembers(type(self.environment), inspect.isfunction)  # of the class, to run no property
        public = [name for name, _ in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        return [getattr(self.environment, name) for name in public]

    @property
    def reward_name(self) -> str | None:
        return type(self.environment).__name__ if hasattr(self.environment, "get_reward") else None

    async def scores(self, limit: float | None) -> dict[str, float | str | None] | None:
        if self.reward_name is None:
            return None
        try:
            score = await self.worker(self.environment.get_reward, limit)
            return {self.reward_name: None if score is None else float(score)}
        except Exception as error:
            return {self.reward_name: f"get_reward raised {type(error).__name__}: {first_line(error)}"}


class Pool:
    """The instances of one environment."""

    def __init__(self, factory: Factory, new_worker: Callable[[], Worker]) -> None:
        self.factory, self.new_worker = factory, new_worker
        self.idle: list[Instance] = []

    async def make(self) -> Instance:
        worker = self.new_worker()
        try:
            environment = await worker(self.factory, None)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(f"data.environment could not be made, with no arguments: {cause}") from error
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(f"The environment {type(environment).__name__} needs a method reset(self, **row).")
        return Instance(environment, worker)

    async def reset(
        self, row: Mapping[str, Any], limit: float | None, tries: int = RESET_TRIES
    ) -> tuple[Instance, str]:
        """An instance for an episode, and what it first shows the policy."""
        try:
            instance = self.idle.pop() if self.idle and tries == RESET_TRIES else await self.make()
            reset = instance.environment.reset
            seen = await instance.worker(partial(reset, **_taken_by(reset, row)), limit)
            return instance, "" if seen is None else as_text(seen)
        except Exception:
            if tries == 1:
                raise
        return await self.reset(row, limit, tries - 1)

    def give_back(self, instance: Instance) -> None:
        if not instance.worker.was_interrupted:  # or an old call could still change it
            self.idle.append(instance)


class Environments:
    """With several, each row names its own in the column `environment`."""

    def __init__(self, given: Factories, new_worker: Callable[[], Worker]) -> None:
        if isinstance(given, str):
            given = load_member(given, lambda member: callable(member) or isinstance(member, Mapping), "class")
        self.are_named = isinstance(given, Mapping)
        named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
        self.pools = {name: Pool(_factory(factory), new_worker) for name, factory in named.items()}

    def __bool__(self) -> bool:
        return bool(self.pools)

    def name_for(self, columns: Mapping[str, Any], origin: str) -> str:
        name = str(columns.get("environment")) if self.are_named else ""
        if self.are_named and name not in self.pools:
            raise UsageError(
                f"{origin} needs a column 'environment' that is one of {', '.join(self.pools)}, "
                f"not {name:.60}.{suggest(name, self.pools)}"
            )
        return name

    def row_of(self, prompt: Prompt) -> dict[str, Any]:
        """The arguments of `reset`."""
        row = {"prompt": prompt.content, **prompt.columns}
        return {name: value for name, value in row.items() if not (self.are_named and name == "environment")}


class EnvironmentReward(Reward):
    """What the `get_reward` of one class of environment gave as each episode ended."""

    outcomes = ("crashed",)

    def __init__(self, class_name: str) -> None:
        super().__init__(class_name)
        self.class_name = class_name

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict | float | None]:
        scores = [(sample.environment_scores or {}).get(self.class_name) for sample in samples]
        return [Verdict(None, "crashed", score) if isinstance(score, str) else score for score in scores]


def _factory(given: Any) -> Factory:
    factory = load_member(given, callable, "class") if isinstance(given, str) else given
    if not callable(factory):
        raise UsageError(f"data.environment takes a class, or a function that makes an instance, not {given!r:.60}.")
    return factory


def _taken_by(function: Callable[..., Any], row: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}
