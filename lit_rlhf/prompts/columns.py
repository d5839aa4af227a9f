"""Finds the prompt and the ground truth in a row: verl's layout, TRL's, raw GSM8K, or named columns."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.images import ImageFile
from lit_rlhf.prompts.files import TRAINING_SPLITS, read_rows, source_name
from lit_rlhf.prompts.image_column import RowImages
from lit_rlhf.prompts.rows import PROMPT_COLUMNS, TRUTH_COLUMNS, USUAL_COLUMNS, plain_name

_ABSENT = object()


class Record(NamedTuple):
    """The fields of a `Prompt` that a file gives. Unlike that class, it needs no torch."""

    content: str | list[dict[str, Any]]
    ground_truth: Any
    columns: dict[str, Any]
    origin: str
    images: tuple[ImageFile, ...] = ()

    @property
    def text(self) -> str:
        """All that the prompt says, without a chat's roles."""
        content = self.content
        return content if isinstance(content, str) else "\n".join(message["content"] for message in content)


@dataclass(frozen=True)
class Columns:
    """The columns to read. One left as `None` is looked for under its usual names. A dot reaches inside a column."""

    prompt: str | None = None
    ground_truth: str | None = None
    encoding: str | None = None
    needs_prompt: bool = True  # not where an environment writes it
    images: str | bool | None = None  # False for none

    def read(self, sources: Iterable[Any], splits: Sequence[str] = TRAINING_SPLITS) -> Iterator[Record]:
        named = [name for name in (self.prompt, self.ground_truth) if name]
        for source in sources:
            row = None
            for origin, row in read_rows(source, self.encoding, named, splits, self.prompt):
                yield self._record(origin, row)
            if row is None:
                raise UsageError(f"{source_name(source)} holds no prompts.")

    def _record(self, origin: str, row: dict[str, Any]) -> Record:
        renamed, prompt_name, truth_names = _layout(tuple(row), self.prompt, self.ground_truth)
        for old, new in renamed:
            row[new] = row.pop(old)
        for name, value in row.items():
            if isinstance(value, str) and not value.isascii():
                row[name] = composed(value, origin, name)

        in_row = RowImages(row, origin, self.images)
        in_row.warn_of_videos(row)
        take = row.pop if self.needs_prompt or prompt_name == "prompt" else row.get  # `reset` gets the whole row
        content = take(prompt_name) if prompt_name in row else _inside(row, prompt_name)
        if not self.needs_prompt and ((content is _ABSENT and not self.prompt) or content in (None, "")):
            content = [{"role": "user", "content": ""}]
        if content is _ABSENT:
            raise _no_column(origin, prompt_name, row, "prompt_column")
        if not (isinstance(content, str) and content and not content.isspace()):
            content = _messages(content, origin, prompt_name)
        (content,), images = in_row.place(content) if in_row else ((content,), ())
        return Record(content, self._ground_truth(origin, row, truth_names), row, origin, images)

    def _ground_truth(self, origin: str, row: dict[str, Any], names: Sequence[str]) -> Any:
        for name in names:
            truth = row[name] if name in row else _inside(row, name)
            if truth is _ABSENT and self.ground_truth:
                raise _no_column(origin, name, row, "ground_truth_column")
            if isinstance(truth, str):
                # GSM8K's answer is a worked solution that ends in "#### 18".
                if name == "answer" and "####" in truth:
                    return truth.rpartition("####")[2].strip()
                if truth:
                    return truth
            elif truth is not _ABSENT and truth is not None and not (isinstance(truth, float) and math.isnan(truth)):
                return truth
        return None


def usual_ground_truth(origin: str, row: dict[str, Any]) -> Any:
    """What a run would take for it, in a row that need not have a prompt."""
    return Columns()._ground_truth(origin, {plain_name(name): value for name, value in row.items()}, TRUTH_COLUMNS)


@lru_cache(maxsize=256)
def _layout(
    names: tuple[Any, ...], prompt: str | None, ground_truth: str | None
) -> tuple[list[tuple[str, str]], str, list[str]]:
    """For rows with these columns: those to rename, the prompt's, and those that may hold the ground truth."""
    plain = {plain_name(name): name for name in names if isinstance(name, str)}
    renamed = [(old, new) for new, old in plain.items() if new in USUAL_COLUMNS and new not in names]
    now = {new: new if (old, new) in renamed else old for new, old in plain.items()}

    def spelt(name: str) -> str:
        return name if name in names and name not in dict(renamed) else now.get(plain_name(name), name)

    prompt = prompt or next((name for name in PROMPT_COLUMNS if name in now), "prompt")
    usual = [name for name in TRUTH_COLUMNS if name in now or name.partition(".")[0] in now]
    return renamed, spelt(prompt), [spelt(ground_truth)] if ground_truth else usual


def _inside(row: Any, path: str) -> Any:
    for key in path.split("."):
        if not isinstance(row, dict) or key not in row:
            return _ABSENT
        row = row[key]
    return row


def _no_column(origin: str, column: str, row: dict[str, Any], option: str) -> UsageError:
    return UsageError(
        f"{origin} has no column {column!r}, only {', '.join(map(repr, row)) or 'none':.300}."
        f"{suggest(column, map(str, row))} Name the right one with {option}."
    )


def composed(text: str, origin: str, column: str) -> str:
    """With each accent joined to its letter, as a tokenizer expects, and not apart, as macOS may store it."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{origin}, column {column!r} holds half of a character, {text[error.start]!a}.") from error
    return unicodedata.normalize("NFC", text)


def _messages(content: Any, origin: str, column: str) -> list[dict[str, Any]]:
    if content is None or isinstance(content, str) or (isinstance(content, list) and not content):
        raise UsageError(f"{origin}, column {column!r} is empty.")
    messages = [read_message(message, origin, column) for message in content] if isinstance(content, list) else [{}]
    if not all(messages):
        raise UsageError(
            f"{origin}, column {column!r} must be text, or a list of messages that each have a role and a content "
            "of text or images."
        )
    if messages[-1]["role"] == "assistant":
        raise UsageError(f"{origin}, column {column!r} ends with the assistant's answer. A prompt must stop before it.")
    return messages


def read_message(message: Any, origin: str, column: str) -> dict[str, Any]:
    """Empty if it is no message."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return {}
    text = message.get("content")
    if isinstance(text, str) and text.isascii() and len(message) == 2:
        return message
    if isinstance(text, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in text):
        text = "".join(part["text"] for part in text)
    elif text is None and message.get("tool_calls"):
        text = ""
    if not isinstance(text, str):
        return {}
    # In a table every message has every field, and a template would take one that is null for given.
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": composed(text, origin, column)}
