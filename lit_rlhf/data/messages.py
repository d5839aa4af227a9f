"""Conversations as data sets spell them."""

import json
import re
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.prompts.columns import composed, read_message
from lit_rlhf.prompts.csv_rows import messages_in
from lit_rlhf.rollout import Messages

Part = str | Messages  # a prompt or a response

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_ROLES |= {"model": "assistant", "function_call": "assistant", "observation": "tool", "function_response": "tool"}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def as_part(value: Any, origin: str, column: str) -> Part:
    """A null is a turn that nobody took."""
    if isinstance(value, str):
        value = messages_in(value, f"{origin}, column {column!r}")
    if isinstance(value, str | int | float):
        return composed(str(value), origin, column)
    entries = [] if value is None else value if isinstance(value, list) else [value]
    messages = [read_message(_in_usual_words(entry), origin, column) for entry in entries]
    if not all(messages):
        raise UsageError(
            f"{origin}, column {column!r} must be text, or a list of messages that each have a role and a content "
            "of text or images."
        )
    return _merged(messages) if entries and "from" in entries[0] else messages


def earlier_turns(history: Any, origin: str) -> Messages:
    """Alpaca's `history`: pairs of an instruction and its answer, or messages."""
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if isinstance(turns := as_part(history, origin, "history"), str):
        if turns.strip() != "[]":
            raise UsageError(f"{origin}, column 'history' must be a list of pairs, or of messages.")
        return []
    return turns


def as_messages(part: Part, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def is_transcript(text: str) -> bool:
    """HH-RLHF's way to write a conversation."""
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def split_transcript(text: str) -> Messages:
    _, *pieces = _SPEAKER.split(text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return _merged(
        [{"role": "user" if speaker == "Human" else "assistant", "content": said} for speaker, said in turns]
    )


def _merged(messages: Messages) -> Messages:
    """In HH-RLHF and ShareGPT a speaker may go on in a second message, which most templates do not take."""
    merged: Messages = []
    for message in messages:
        last = merged[-1] if merged else {}
        if last.get("role") == message["role"] != "tool" and len(last) == len(message) == 2:
            merged[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged


def text_of(message: dict[str, Any]) -> str:
    """With its reasoning and its tool calls."""
    fields = (message.get(name) for name in ("reasoning_content", "thinking", "content", "tool_calls"))
    return "".join(each if isinstance(each, str) else json.dumps(each, default=str) for each in fields if each)


def _in_usual_words(message: Any) -> Any:
    """ShareGPT has `from` and `value`, and roles of its own."""
    if not isinstance(message, dict):
        return message
    role, content = message.get("role") or message.get("from"), message.get("content", message.get("value"))
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    if role == "function_call" and (calls := _tool_calls(content)):
        return rest | {"role": "assistant", "content": "", "tool_calls": calls}
    return rest | {
        "role": _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else role,
        "content": content,
    }


def _tool_calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
    except (TypeError, ValueError):
        return []
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
