"""A run's tools and environments, and which of them each row may call."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lit_rlhf.errors import UsageError, require_positive, suggest
from lit_rlhf.prompts.tool_column import Schemas, names_of, row_tools
from lit_rlhf.tools.environments import EnvironmentReward, Environments, Factories, Instance
from lit_rlhf.tools.functions import Tools, load_tools, schemas_of


class Toolbox:
    def __init__(self, tools: Tools, environment: Factories, timeout: float | None) -> None:
        require_positive(tool_timeout=timeout)
        self.functions, self.environments, self.timeout = load_tools(tools), Environments(environment), timeout
        self._schemas = {"": schemas_of(self.functions)}
        self.rewards: list[EnvironmentReward] = []
        self.is_read_by_rewards = False  # an environment then stays with its episode until that is scored

    def __bool__(self) -> bool:
        return bool(self.functions or self.environments)

    def inspect(self) -> None:
        """Make one of each environment, to see its tools and its reward. An episode gets it later."""
        instances: dict[str, Instance] = {}
        for name, pool in self.environments.pools.items():
            if not pool.idle:
                with ThreadPoolExecutor(1) as thread:  # since a notebook's own event loop runs in this one
                    pool.idle.append(thread.submit(asyncio.run, pool.make()).result())
            instances[name] = pool.idle[0]
        self._schemas |= {name: schemas_of(self.functions + each.tools) for name, each in instances.items()}
        names = dict.fromkeys(each.reward_name for each in instances.values())
        self.rewards = [EnvironmentReward(name) for name in names if name]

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

    def close(self) -> None:
        for pool in self.environments.pools.values():
            pool.idle.clear()
