"""A run's tools and environments, and which of them each row may call."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from lit_rlhf.errors import UsageError, require_positive, suggest, warn
from lit_rlhf.prompts.tool_column import Schemas, names_of, row_tools
from lit_rlhf.tools.environments import EnvironmentReward, Environments, Factories, Instance, Pool
from lit_rlhf.tools.functions import Outcome, Tools, load_tools, schemas_of
from lit_rlhf.tools.main_thread import MainThreadQueue, main_thread_dependency
from lit_rlhf.tools.worker import Worker

SUSPICIOUS_FAILURES = 16  # of a tool that has never worked


class Toolbox:
    """With `threads`, blocking calls of different episodes run at the same time. None leaves that to their code."""

    def __init__(
        self, tools: Tools, environment: Factories, timeout: float | None, threads: bool | None = None
    ) -> None:
        require_positive(tool_timeout=timeout)
        self.functions, self.environments = load_tools(tools), Environments(environment, self.worker)
        self.timeout, self.threads, self.main_thread = timeout, threads, MainThreadQueue()
        self.rewards: list[EnvironmentReward] = []
        self.is_read_by_rewards = False  # an environment then stays with its episode until that is scored
        self._schemas = {"": schemas_of(self.functions)}
        self._failures: Counter[str] = Counter()
        self._have_worked: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.functions or self.environments)

    def worker(self) -> Worker:
        return Worker(self.main_thread if self.threads is False else None)

    def inspect(self) -> None:
        """Make one of each environment, to see its tools and its reward. An episode gets it later."""
        instances = {name: self._first_of(pool) for name, pool in self.environments.pools.items()}
        self._schemas |= {name: schemas_of(self.functions + each.tools) for name, each in instances.items()}
        names = dict.fromkeys(each.reward_name for each in instances.values())
        self.rewards = [EnvironmentReward(name) for name in names if name]
        for tool in self.functions + [tool for each in instances.values() for tool in each.tools]:
            if self.threads is None and (dependency := main_thread_dependency(tool)):
                warn(
                    f"The tool {tool.__name__} uses {dependency}, so blocking tools run one at a time in the trainer's "
                    "thread, with no tool_timeout. data.tool_threads overrides that."
                )
                self.threads = False
                self.close()  # these were made in threads

    def schemas(self, columns: Mapping[str, Any], origin: str) -> Schemas | None:
        """What a row's prompt shows. One that lists its own tools may call only those."""
        offered, listed = self._schemas[self.environments.name_for(columns, origin)], row_tools(columns, origin)
        if listed and self:
            known = names_of(offered)
            if unknown := [name for name in names_of(listed) if name not in known]:
                raise UsageError(
                    f"{origin} lists the tool {unknown[0]!r}, which neither data.tools nor data.environment has."
                    f"{suggest(unknown[0], known)}"
                )
        return listed or offered or None

    def review(self, outcomes: Sequence[Outcome]) -> None:
        """A broken tool ends no run, so it could go unnoticed."""
        for outcome in outcomes:
            if outcome.error is None:
                self._have_worked.add(outcome.name)
            elif outcome.error in ("exception", "timeout") and outcome.name not in self._have_worked:
                self._failures[outcome.name] += 1
                if self._failures[outcome.name] == SUSPICIOUS_FAILURES:
                    warn(
                        f"The first {SUSPICIOUS_FAILURES} calls of the tool {outcome.name} all failed, the last with "
                        f"{outcome.text:.200}. If it cannot work in a thread, set data.tool_threads to false."
                    )

    def close(self) -> None:
        self.main_thread.waiting.clear()
        for pool in self.environments.pools.values():
            pool.idle.clear()

    def _first_of(self, pool: Pool) -> Instance:
        if not pool.idle:
            with ThreadPoolExecutor(1) as thread:  # since a notebook's own event loop runs in this one
                made = thread.submit(asyncio.run, pool.make())
                while wait([made], 0.01).not_done:
                    self.main_thread.run()
            pool.idle.append(made.result())
        return pool.idle[0]
