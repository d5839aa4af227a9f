"""What a chat template writes between one turn of the policy and its next.

The turn itself was sampled, and is never rendered. A stand-in with a mark takes its place, and the template's text
is read from that mark on.
"""

import json
import re
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.prompts.encoding import PromptEncoder, RefusedChatError
from lit_rlhf.prompts.tool_column import Schemas
from lit_rlhf.rollout import Messages, Prompt

# Letters and digits, which no template escapes, and which no tool's output can hold by chance.
_SAID, _CALLED, _ADDED, _SPECIAL = (f"{name}{uuid.uuid4().hex}" for name in "SCAT")


@dataclass(frozen=True)
class Between:
    closing: list[int]  # what ends the policy's turn, for one that has not ended it itself
    rest: list[int]  # the messages, and the opening of its next turn
    history: Messages  # stand-ins for the turn and the messages, as some templates count what came before


class TurnWriter:
    """For one episode."""

    def __init__(
        self, encoder: PromptEncoder, prompt: Prompt, tools: Schemas | None, stop_ids: Collection[int]
    ) -> None:
        self.encoder, self.origin, self.tools, self.stop_ids = encoder, prompt.origin, tools, stop_ids
        content = prompt.content
        self.start = [{"role": "user", "content": content}] if isinstance(content, str) else content

    def between(self, history: Messages, messages: Messages) -> Between:
        messages = [_identified(message, len(history) + at) for at, message in enumerate(messages)]
        marked = [message | {"content": _ADDED} for message in messages]
        problem = "leaves it out"
        for turn in _stand_ins(messages):
            try:
                cut = self._closing_in([*history, turn], marked)
                if cut is not None:
                    ids = self._ids_after([*history, turn], messages)
                    return Between(ids[cut], ids[cut.stop :], [*history, *_unmarked([turn, *marked])])
            except RefusedChatError as error:
                problem = f"refuses it: {error.reason.rstrip('.')}"
        roles = " and ".join(dict.fromkeys(repr(message["role"]) for message in messages))
        raise self._refusal(f"cannot show a message of the role {roles} after an answer. It {problem}")

    def check(self) -> None:
        """Refuse one that cannot show a tool's result, or that writes it otherwise once another has followed."""
        result = {"role": "tool", "name": "tool", "content": _ADDED}
        first = self.between([], [result]).history
        second = self.between(first, [result]).history[len(first) :]
        first[-1]["content"] = _ADDED
        alone, followed = (self._text_after(first, later) for later in ([], second))
        for marks in self.encoder.reasoning.marks:  # which many templates drop from earlier turns
            alone = alone.partition(marks.opening)[0]
        if not followed.startswith(alone):
            raise self._refusal("rewrites a tool's result when a later one comes, so no episode could match it")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(
            f"The chat template of {self.encoder.tokenizer.name_or_path or 'the policy'} {problem}. Use another "
            "model, or give another template as data.chat_template_args.chat_template."
        )

    def _closing_in(self, history: Messages, marked: Messages) -> slice | None:
        """Where the turn ends, in the tokens after its mark. None if this stand-in does not serve."""
        is_call = not history[-1]["content"]
        tail = self._text_after(history, marked)
        if tail.count(_ADDED) < len(marked) or _CALLED in tail:
            return None
        ids = self._ids(tail.partition(_ADDED)[0])
        stop = next((place for place, token in enumerate(ids) if token in self.stop_ids), None)
        if is_call:  # before the stop token stands the end of the call, which the policy has written
            return None if stop is None else slice(stop, stop + 1)
        blank = next((place for place, token in enumerate(ids) if self._decode(token).strip()), len(ids))
        # gpt-oss ends its last answer with a stop token, and an earlier one with another special token.
        is_special = blank < len(ids) and self._decode(ids[blank]) in self.encoder.special_tokens
        is_closing = stop == blank or (is_special and self._text_after(history, [], is_open=False).strip())
        return slice(0, blank + 1 if is_closing else 0)

    def _ids_after(self, history: Messages, messages: Messages) -> list[int]:
        """A special token in a message stays text, so that a tool's output ends no message and begins none."""
        held: list[str] = []

        def hold(found: re.Match[str]) -> str:
            held.append(found[0])
            return f"{_SPECIAL}{len(held) - 1}T"

        def masked(content: Any) -> Any:
            return self.encoder.special_pattern.sub(hold, content) if isinstance(content, str) else content

        text = self._text_after(
            history, [message | {"content": masked(message.get("content"))} for message in messages]
        )
        ids: list[int] = []
        for place, part in enumerate(re.split(f"{_SPECIAL}([0-9]+)T", text)):
            ids += self.encoder.plain_ids(held[int(part)]) if place % 2 else self._ids(part)
        return ids

    def _text_after(self, history: Messages, messages: Messages, is_open: bool = True) -> str:
        text = self.encoder.render([*self.start, *history, *messages], self.origin, is_open, self.tools)
        _, mark, tail = text.rpartition(history[-1]["content"] or _CALLED)
        return tail if mark else ""

    def _ids(self, text: str) -> list[int]:
        return self.encoder.ids([text])[0]

    def _decode(self, token: int) -> str:
        return str(self.encoder.tokenizer.decode([token]))


def tool_call(name: str, arguments: Any, call_id: str) -> dict[str, Any]:
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def _identified(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Templates match a result to its call by an id, which for Mistral's has nine characters."""
    return {"tool_call_id": f"call{number:05}", **message} if message["role"] == "tool" else message


def _stand_ins(messages: Messages) -> Iterator[dict[str, Any]]:
    """For the policy's turn, the most faithful first. Many templates show a result only after its call."""
    answer = {"role": "assistant", "content": _SAID}
    if results := [message for message in messages if message["role"] == "tool"]:
        arguments = {"text": _CALLED}
        for content, given in (("", arguments), ("", json.dumps(arguments)), (_SAID, arguments)):
            calls = [tool_call(each.get("name") or "tool", given, each["tool_call_id"]) for each in results]
            yield answer | {"content": content, "tool_calls": calls}
    yield answer


def _unmarked(messages: Messages) -> Messages:
    return json.loads(re.sub(f"{_SAID}|{_CALLED}|{_ADDED}", "text", json.dumps(messages, default=str)))
