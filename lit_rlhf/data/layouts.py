"""Finds a demonstration or a pair in a row. Both come out as a prompt whose ground truth is its responses, the chosen
one first. Prompt and responses are all text, or all lists of messages.

- TRL's demonstration is `messages`; or `prompt` and `completion`, as text or messages; or `text`, all of which is
  trained. Its pair is `chosen` and `rejected`, as text or messages, with or without `prompt`.
- HH-RLHF's pair is two transcripts of `Human:` and `Assistant:`, and its `chosen` side is a demonstration.
- UltraFeedback is read as binarized, or as released, where the best and the worst of `completions` are the pair. Its
  `messages` are a demonstration.
- ShareGPT has `conversations` of `from` and `value`, and for a pair a `chosen` and a `rejected` message.
- Alpaca has `instruction`, `input` and `output`, with any `system` and `history`, or else `question` and `answer`. A
  pair has `chosen` and `rejected`.

No turn of a row's `prompt` is trained, nor an assistant's message with `weight: 0`. A row's `tools` and
`chat_template_kwargs` go to the chat template.

TRL's rows of text are joined as they are, and end in EOS. HH-RLHF's and Alpaca's go through the chat template if the
model has one, and `data.chat` decides it for both kinds. Without a template, a blank line separates an instruction from
its answer. A base model can borrow a template through `data.chat_template`, which adds no tokens to the vocabulary.

A pair with equal sides, a row with nothing to train on, a chat that the template refuses or whose tool calls it cannot
show, and a row over `data.max_tokens` are left out. A warning counts each kind and names its first five. With
`data.overlong_rows: cut`, a long row loses its end, and so does not teach the model to stop there.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lit_rlhf.data.messages import Part, as_messages, as_part, earlier_turns, is_transcript, split_transcript, text_of
from lit_rlhf.errors import UsageError
from lit_rlhf.prompts.columns import Record
from lit_rlhf.prompts.encoding import shared_start
from lit_rlhf.prompts.files import read_rows, source_name
from lit_rlhf.prompts.image_column import RowImages, count_marks
from lit_rlhf.prompts.rows import plain_name
from lit_rlhf.rollout import Messages

_USUAL_NAMES = {
    "conversation": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "problem", "query", "input"),
    "completion": ("completion", "response", "output", "answer", "solution", "chosen", "text"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
}


@dataclass(frozen=True)
class Layouts:
    of_pairs: bool
    named: Mapping[str, str | None] = field(default_factory=dict)  # the user's own columns, by their usual names
    chat: bool | None = None
    system_prompt: str | None = None
    encoding: str | None = None
    has_template: bool = False
    image_column: str | bool | None = None
    row_columns: Mapping[str, float | None] = field(default_factory=dict)  # that the module reads, with defaults

    def read(self, sources: Iterable[Any], splits: Sequence[str]) -> Iterator[Record]:
        expected = [name for kind in _USUAL_NAMES for name in self._names(kind)]
        for source in sources:
            row = None
            for origin, row in read_rows(source, self.encoding, expected, splits, self.named.get("prompt")):
                yield self._record({plain_name(str(name)): _or_none(value) for name, value in row.items()}, origin)
            if row is None:
                raise UsageError(f"{source_name(source)} holds no rows.")

    def _record(self, row: dict[str, Any], origin: str) -> Record:
        in_row = RowImages(row, origin, self.image_column)
        in_row.warn_of_videos(row)
        layouts = replace(self, chat=True) if in_row.in_column and self.has_template and self.chat is None else self
        prompt, responses = layouts._pair(row, origin) if self.of_pairs else layouts._demonstration(row, origin)
        (prompt, *responses), images = in_row.place(prompt, *responses) if in_row else ((prompt, *responses), ())
        if images:
            self._require_asked(responses, origin)
        if not isinstance(prompt, str):
            system = _system(row) or self.system_prompt
            if system and not any(message["role"] == "system" for message in prompt):
                prompt = [{"role": "system", "content": system}, *prompt]
        numbers = {name: _number(row, name, default, origin) for name, default in self.row_columns.items()}
        return Record(prompt, responses, {"numbers": numbers, "template": _template_args(row, origin)}, origin, images)

    def _require_asked(self, responses: Sequence[Part], origin: str) -> None:
        """A demonstration may show more images in later turns. A pair's are computed once, with its prompt."""
        for response in responses:
            if not (isinstance(response, str) or self.of_pairs):
                response = [message for message in response if message["role"] == "assistant"]
            if count_marks(response):
                raise UsageError(f"{origin} has an image in a response. Only the prompt can hold one.")

    def _demonstration(self, row: dict[str, Any], origin: str) -> tuple[Part, Sequence[Part]]:
        is_named = self.named.get("prompt") or self.named.get("completion")
        if not is_named and (column := self._column("conversation", row)):
            return self._split([as_part(row[column], origin, column)], origin)
        column = self._required("completion", row, origin)
        return self._joined(row, [as_part(row[column], origin, column)], origin)

    def _pair(self, row: dict[str, Any], origin: str) -> tuple[Part, Sequence[Part]]:
        if isinstance(row.get("completions"), list) and not self._column("chosen", row):
            row = row | _best_and_worst(row["completions"], origin)
        columns = [self._required(side, row, origin) for side in ("chosen", "rejected")]
        return self._joined(row, [as_part(row[column], origin, column) for column in columns], origin)

    def _joined(self, row: dict[str, Any], sides: list[Part], origin: str) -> tuple[Part, Sequence[Part]]:
        """With the row's prompt, unless the sides hold their own. No turn of that prompt is trained."""
        column = self._prompt_column(row, origin)
        if column is None or any(isinstance(side, list) and side and side[0]["role"] != "assistant" for side in sides):
            return self._split(sides, origin)
        prompt = as_part(row[column], origin, column)
        if isinstance(prompt, str) and column == "instruction" and (more := row.get("input") or row.get("context")):
            prompt = f"{prompt}\n\n{more}"
        texts = [side for side in sides if isinstance(side, str)]
        if isinstance(prompt, str) and len(texts) == len(sides):
            is_question, system = column != "prompt" and not self.named.get("prompt"), _system(row)
            if is_transcript(prompt):
                wholes: list[Part] = [text if text.startswith(prompt) else prompt + text for text in texts]
                return self._split([wholes[0], wholes[-1]], origin, len(sides))
            if not self._takes_chat(is_dialogue=is_question or bool(system)):
                prompt = f"{system}\n\n{prompt}" if system else prompt
                return prompt, [f"\n\n{text}" if is_question and text else text for text in texts]
        asked, answers = as_messages(prompt, "user"), [as_messages(side, "assistant") for side in sides]
        if column == "instruction" and row.get("history"):
            return self._split([[*earlier_turns(row["history"], origin), *asked, *each] for each in answers], origin)
        return asked, answers

    def _prompt_column(self, row: dict[str, Any], origin: str) -> str | None:
        if self.named.get("prompt"):
            return self._required("prompt", row, origin)
        if row.get("instruction") and "output" in row:  # beside these, `prompt` is the whole row in Alpaca's template
            return "instruction"
        return self._column("prompt", row) or self._column("conversation", row)

    def _split(self, wholes: list[Part], origin: str, kept: int = 2) -> tuple[Part, Sequence[Part]]:
        """Each holds the prompt and a response. Two that are equal part before their last answer."""
        texts = [whole for whole in wholes if isinstance(whole, str)]
        are_transcripts = all(map(is_transcript, texts))
        if len(texts) == len(wholes) and not (are_transcripts and self._takes_chat(is_dialogue=True)):
            if self._takes_chat(is_dialogue=False):
                raise UsageError(f"{origin} is text with no prompt, so it cannot be made a chat. Unset data.chat.")
            start = _prompt_of_texts(texts, are_transcripts)
            return start, [text[len(start) :] for text in texts][:kept]
        chats = [split_transcript(whole) if isinstance(whole, str) else whole for whole in wholes]
        prompt = _prompt_of_chats(chats)
        return prompt, [chat[len(prompt) :] for chat in chats][:kept]

    def _takes_chat(self, is_dialogue: bool) -> bool:
        if self.chat is not None:
            return self.chat
        return self.system_prompt is not None or (is_dialogue and self.has_template)

    def _names(self, kind: str) -> Sequence[str]:
        return [plain_name(name)] if (name := self.named.get(kind)) else _USUAL_NAMES[kind]

    def _column(self, kind: str, row: dict[str, Any]) -> str | None:
        """A table that mixes layouts has nulls in the columns of the others."""
        return next((name for name in self._names(kind) if row.get(name) is not None), None)

    def _required(self, kind: str, row: dict[str, Any], origin: str) -> str:
        present = [
            name for name in (*self._names(kind), *_USUAL_NAMES["conversation"] * (not self.of_pairs)) if name in row
        ]
        if self.named.get(kind):
            present = [name for name in present if name in self._names(kind)]
        if not present:
            wanted = " or 'messages'" if kind == "completion" and not self.named.get(kind) else ""
            raise UsageError(
                f"{origin} has no column {self._names(kind)[0]!r}{wanted}, only {', '.join(map(repr, row)):.300}. "
                f"Name the right one with data.{kind}_column."
            )
        return self._column(kind, row) or present[0]


def _or_none(value: Any) -> Any:
    """pandas fills an empty cell with NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _system(row: dict[str, Any]) -> str:
    return str(row.get("system") or row.get("system_prompt") or "")


def _prompt_of_texts(texts: list[str], are_transcripts: bool) -> str:
    shared = texts[0][: shared_start(texts[0], texts[-1])]
    if are_transcripts:
        return "".join(shared.rpartition("\n\nAssistant:")[:2])
    # A lone text is all response. Two part at the start of a word, as tokens do.
    return "" if len(texts) == 1 else shared[: len(shared) - len(_last_word(shared))]


def _last_word(text: str) -> str:
    backwards = re.match(r"\S*\s*", text[::-1])
    return backwards[0] if backwards else ""


def _prompt_of_chats(chats: list[Messages]) -> Messages:
    first, other = chats[0], chats[-1]
    # An opening greeting answers nothing.
    answers = [at for at, message in enumerate(first) if at and message["role"] == "assistant"]
    if len(chats) == 1:
        return first[: min(answers, default=len(first))]
    shared = next((at for at, pair in enumerate(zip(first, other, strict=False)) if pair[0] != pair[1]), None)
    return first[: max(answers, default=len(first)) if shared is None else shared]


def _best_and_worst(completions: list[Any], origin: str) -> dict[str, Any]:
    """UltraFeedback as released, with several rated responses to an instruction. A tie gives equal sides."""
    try:
        rated = [(each.get("fine-grained_score") or each["overall_score"], each["response"]) for each in completions]
        best, worst = (pick(rated, key=lambda pair: pair[0], default=(0, ""))[1] for pick in (max, min))
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"{origin}: each of its completions needs a response and an overall_score.") from error
    return {"chosen": best, "rejected": worst}


def _number(row: dict[str, Any], name: str, default: float | None, origin: str) -> float:
    cell = row.get(plain_name(name))
    given = "" if cell is None else str(cell).strip().lower()
    try:
        number = float({"": "nan", "true": "1", "false": "0"}.get(given, given))
    except ValueError as error:
        raise UsageError(f"{origin}: {name} must be a number, not {cell!r:.50}.") from error
    if math.isfinite(number):
        return number
    if default is None:
        raise UsageError(f"{origin} has no number in the column {name}.")
    return default


def _template_args(row: dict[str, Any], origin: str) -> dict[str, Any]:
    """The row's own arguments for the chat template."""
    try:
        tools, more = (row.get(name) or None for name in ("tools", "chat_template_kwargs"))
        arguments = dict(json.loads(more) if isinstance(more, str) else more or {})
        tools = json.loads(tools) if isinstance(tools, str) else tools
    except (TypeError, ValueError) as error:
        raise UsageError(f"{origin}: tools and chat_template_kwargs must be JSON. {error}") from error
    return arguments | ({"tools": tools} if tools else {})


def flaw(record: Record) -> str | None:
    """Why nothing can be learnt from it, in words that follow "rows"."""
    said = [_said(response) for response in record.ground_truth]
    if len(said) == 2 and said[0] == said[1] and said[0] is not None:
        return "have equal sides"
    has_no_prompt = not record.content and not isinstance(record.content, str)
    return "have nothing to train on" if None in said or not any(said) or has_no_prompt else None


def _said(response: Part) -> str | None:
    """None if the assistant has no turn in it."""
    if isinstance(response, str):
        return response.strip()
    answers = [
        text_of(message) for message in response if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return "".join(answers).strip() if answers else None
