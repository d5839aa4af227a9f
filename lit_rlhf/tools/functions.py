"""Functions as tools: their schemas, and a turn's calls to them."""

import asyncio
import inspect
import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.plugins import load_member
from lit_rlhf.prompts.tool_column import Schemas
from lit_rlhf.tools.parsing import Call
from lit_rlhf.tools.worker import TimeLimitError, Worker

Tool = Callable[..., Any]
Tools = Sequence[str | Tool] | str | Tool | None  # in the order that a config can save


class Outcome(NamedTuple):
    """What goes back to the policy, and what the logs say of it."""

    name: str
    text: str
    arguments: str = ""
    seconds: float = 0.0
    error: str | None = None

    @property
    def note(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments, "seconds": self.seconds, "error": self.error}

    @classmethod
    def of_error(cls, name: str, kind: str, cause: str) -> "Outcome":
        return cls(name, str({"error": cause}), error=kind)  # as TRL words it


def load_tools(given: Tools) -> list[Tool]:
    """A name may stand for a function, or for a list of them."""
    if isinstance(given, str):
        return load_tools(load_member(given, lambda member: callable(member) or isinstance(member, list | tuple)))
    if isinstance(given, Sequence):
        return [tool for each in given for tool in load_tools(each)]
    if given is not None and not (inspect.isfunction(given) or inspect.ismethod(given)):
        hint = " Give a class as data.environment." if inspect.isclass(given) else ""
        raise UsageError(f"data.tools takes functions, not {given!r:.60}.{hint}")
    return [] if given is None else [given]


def schemas_of(tools: Sequence[Tool]) -> Schemas:
    names = [tool.__name__ for tool in tools]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"Two tools are named {min(repeated)!r}.")
    return list(map(_schema, tools))


def _schema(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' own kinds share no other base
        hint = " Begin a method's name with _ if it is no tool." if inspect.ismethod(tool) else ""
        raise UsageError(
            f"The tool {tool.__qualname__} needs type hints, and a docstring that describes each argument under "
            f'"Args:". {first_line(error).rstrip(".!")}.{hint}'
        ) from error


async def run_calls(
    calls: Sequence[Call], tools: Mapping[str, Tool], worker: Worker, limit: float | None
) -> list[Outcome]:
    """As in TRL, a turn's blocking calls run in order, and its async ones together."""
    in_order = asyncio.Lock()

    async def run(call: Call) -> Outcome:
        if inspect.iscoroutinefunction(tools.get(call.name)):
            return await _run(call, tools, worker, limit)
        async with in_order:
            return await _run(call, tools, worker, limit)

    return await asyncio.gather(*map(run, calls))


async def _run(call: Call, tools: Mapping[str, Tool], worker: Worker, limit: float | None) -> Outcome:
    arguments, start = json.dumps(call.arguments, ensure_ascii=False, default=str, skipkeys=True), time.perf_counter()
    try:
        if call.name in tools:
            outcome = Outcome(call.name, as_text(await worker(partial(tools[call.name], **call.arguments), limit)))
        else:
            outcome = Outcome.of_error(call.name, "unknown", f"Tool {call.name} not found.")
    except TimeLimitError as error:
        outcome = Outcome.of_error(call.name, "timeout", str(error))
    except Exception as error:
        outcome = Outcome.of_error(call.name, "exception", str(error) or type(error).__name__)
    return outcome._replace(arguments=arguments, seconds=time.perf_counter() - start)


def as_text(result: Any) -> str:
    """TRL's content blocks are joined, and anything else is printed."""
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if all(isinstance(part.get("text"), str) for part in result):
            return "".join(part["text"] for part in result)
        if any(part["type"] == "image" for part in result):
            raise UsageError("it gave an image, and the policy reads only text from a tool")
    return str(result)
