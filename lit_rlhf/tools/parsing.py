"""Finds the tool calls in a turn, in the format that the model's own chat template writes."""

import ast
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.between_turns import tool_call
from lit_rlhf.prompts.encoding import PromptEncoder, RefusedChatError
from lit_rlhf.prompts.tool_column import Schemas
from lit_rlhf.reasoning import after_reasoning
from lit_rlhf.tools.formats import FORMATS, CallFormat

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_QUESTION = "What is the probe's reading?"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Parsed(NamedTuple):
    content: str  # without the reasoning and the calls
    calls: list[Call]
    reasoning: str = ""
    problem: str = ""  # why a call could not be read

    def as_message(self) -> dict[str, Any]:
        """As TRL gives it to a reward function."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in more.items() if value}


_PROBE = Call("read_probe", {"place": "north", "depth": 3})
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in (("place", "string"), ("depth", "integer"))}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
PROBE_TOOLS = [{"type": "function", "function": {"name": _PROBE.name, "description": "d", "parameters": _PARAMETERS}}]


class CallParser:
    """`name` is one of `FORMATS`. Without it, the format is the one that reads back what the template writes."""

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int], name: str | None = None) -> None:
        self.encoder, self.stops = encoder, [encoder.tokenizer.decode([token]) for token in stop_ids]
        self.format = FORMATS[name] if name else self._own_format()

    def require_format(self) -> None:
        if self.format is None:
            raise UsageError(
                f"The chat template of {self.encoder.tokenizer.name_or_path or 'the policy'} writes no tool call in a "
                f"known format. Use a model that was made for tools, or set data.tool_call_format to the one that "
                f"your prompt teaches: {', '.join(FORMATS)}."
            )

    def __call__(self, text: str, tools: Schemas | None, opens_reasoning: bool = False) -> Parsed:
        """`text` has its special tokens, but for the one that stopped it."""
        return self._parse(self.format, text, tools, opens_reasoning)

    def _parse(self, form: CallFormat | None, text: str, tools: Schemas | None, opens_reasoning: bool) -> Parsed:
        reasoning = ""
        for marks in self.encoder.reasoning.marks:  # a call that it only thought about is none
            thought, closing, rest = text.partition(marks.closing)
            is_opened = thought.lstrip().startswith(marks.opening)
            if closing and (is_opened or opens_reasoning):
                reasoning, text, opens_reasoning = thought.replace(marks.opening, "").strip(), rest, False
                break
            if is_opened and not marks.answer:  # gpt-oss goes from its reasoning to a call without that closing
                return Parsed("", [], thought.replace(marks.opening, "").strip())
        calls, content, problem = [], text, ""
        try:
            if form is not None and tools:
                message = parse_response(text, form.template, prefix="", tools=tools)
                calls, content = list(_calls(message.get("tool_calls") or [])), message.get("content") or ""
                if not calls and any(mark in text for mark in form.marks):
                    problem = "it is not in the format of a tool call"
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
            problem = first_line(error.__cause__ or error)
        said = "" if opens_reasoning else self.encoder.special_pattern.sub("", after_reasoning(content))
        return Parsed(said.strip(), calls, reasoning, problem)

    def _own_format(self) -> CallFormat | None:
        own = getattr(self.encoder.tokenizer, "response_template", None)
        for written in self._written_calls():
            known = [form for form in FORMATS.values() if self._reads(form, written)]
            if own and self._reads(CallFormat(own), written):
                return CallFormat(own, known[0].marks if known else ())
            if known:
                return known[0]
        return None

    def _reads(self, form: CallFormat, written: str) -> bool:
        return self._parse(form, written, PROBE_TOOLS, opens_reasoning=False).calls == [_PROBE]

    def _written_calls(self) -> Iterator[str]:
        """The probe's call, as the policy would write it. Templates take arguments as a dict or as JSON text."""
        question: dict[str, Any] = {"role": "user", "content": _QUESTION}
        result = {"role": "tool", "name": _PROBE.name, "tool_call_id": "call00000", "content": "1"}
        for arguments in (_PROBE.arguments, json.dumps(_PROBE.arguments)):
            calls = [tool_call(_PROBE.name, arguments, "call00000")]
            call: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": calls}
            with suppress(RefusedChatError):
                asked, answered = (
                    self.encoder.render(chat, "", True, PROBE_TOOLS).rpartition(_QUESTION)[2]
                    for chat in ([question], [question, call, result])
                )
                text = answered.removeprefix(asked)
                ends = [text.find(stop, max(text.find(_PROBE.name), 0)) for stop in self.stops]
                yield text[: min((end for end in ends if end >= 0), default=None)]


def _calls(found: Any) -> Iterator[Call]:
    if isinstance(found, list):
        for each in found:
            yield from _calls(each)
    elif isinstance(found, str):
        yield from _python_calls(found)
    elif isinstance(found, dict):
        call = found["function"] if isinstance(found.get("function"), dict) else found
        arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if call.get(key) is not None), {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
            raise ValueError("a call needs a name, and an object of arguments")
        yield Call(call["name"], arguments)
    else:
        raise ValueError("a call must be an object")


def _python_calls(text: str) -> Iterator[Call]:
    """`[f(a=1), g()]`, or a call on each line. Nothing of it is run."""
    for statement in ast.parse(text.strip()).body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("a call must be NAME(ARGUMENT=VALUE, ...)")
            yield Call(ast.unparse(call.func), {str(each.arg): _literal(each.value) for each in call.keywords})


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:  # templates write a value as JSON too, with its true, false and null
        return json.loads(ast.unparse(node).replace("'", '"'))
