"""Turns prompts into the token ids that both the engine and the trainer use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.prompts.reasoning import ReasoningFinder
from lit_rlhf.rollout import Messages, Prompt, TokenIds

OVERLONG_CHOICES = ("drop", "cut_left", "cut_right", "cut_middle", "refuse")
_ANSWER = "\ue000"  # a private character, which stands in for the policy's answer in a template


class RefusedChatError(UsageError):
    def __init__(self, origin: str, reason: str) -> None:
        super().__init__(origin, reason)
        self.origin, self.reason = origin, reason

    def __str__(self) -> str:
        return f"{self.origin}: the chat template refuses it: {self.reason}"


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    chat: bool = False
    system_prompt: str | None = None
    max_tokens: int | None = None
    overlong: str = "drop"
    template_args: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: float = math.inf  # ids that the model embeds

    def encode(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With their `ids`, cut to `max_tokens`. Those to drop or refuse were found at the start."""
        return [self.cut(prompt) for prompt in self.tokenise(prompts)]

    def tokenise(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With their `ids`, however many."""
        prompts = [self._as_messages(prompt) for prompt in prompts]
        texts = [p.content if isinstance(p.content, str) else self.render(p.content, p.origin) for p in prompts]
        encoded = []
        for prompt, ids in zip(prompts, self._ids(texts), strict=True):
            # A chat template writes its own opening token, and so may a user.
            if isinstance(prompt.content, str) and ids[: len(self.opening)] != self.opening:
                ids = self.opening + ids
            if not ids:
                raise UsageError(f"{prompt.origin}: the prompt has no tokens.")
            if max(ids) >= self.vocabulary:
                raise UsageError(
                    f"{prompt.origin} has the token id {max(ids)}, but the model embeds only {self.vocabulary}. "
                    "Its tokenizer was extended without it."
                )
            encoded.append(replace(prompt, ids=tuple(ids)))
        return encoded

    def cut(self, prompt: Prompt) -> Prompt:
        """Take tokens out of what the user wrote. The template's own stay, or the model would not know to answer."""
        ids, limit = prompt.ids, self.max_tokens
        if limit is None or len(ids) <= limit:
            return prompt
        head, tail = self._frame(prompt)
        if (room := limit - head - tail) < 1:
            raise UsageError(
                f"{prompt.origin} cannot be cut to {limit} tokens, as the template and system prompt alone "
                f"take {head + tail}. Raise data.max_prompt_tokens."
            )
        head += {"cut_right": room, "cut_middle": room // 2}.get(self.overlong, 0)
        return replace(prompt, ids=ids[:head] + ids[len(ids) - (limit - head) :])

    def between_answers(self, prompt: Prompt, messages: Messages) -> list[int]:
        """What the template writes from the end of an answer, through `messages`, to the start of the next."""
        start = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        text = self.render([*start, {"role": "assistant", "content": _ANSWER}, *messages], prompt.origin)
        # Counted, since the prompt or a tool's output may hold that character too.
        earlier = self.render(start, prompt.origin).count(_ANSWER)
        return self._ids([text.split(_ANSWER, earlier + 1)[-1]])[0]

    @cached_property
    def reasoning(self) -> ReasoningFinder:
        return ReasoningFinder(self.tokenizer, lambda messages, is_open: self.render(messages, "", is_open))

    def _as_messages(self, prompt: Prompt) -> Prompt:
        messages = prompt.content
        if isinstance(messages, str):
            if not self.chat and self.system_prompt is None:
                return prompt
            messages = [{"role": "user", "content": messages}]
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return replace(prompt, content=messages)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text. Those after it would end the prompt."""
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        mask = marked["special_tokens_mask"]
        return marked["input_ids"][: mask.index(0) if 0 in mask else 0]

    def _frame(self, prompt: Prompt) -> tuple[int, int]:
        """How many of its tokens, at its start and at its end, would be the same whatever the user had written."""
        if isinstance(prompt.content, str):
            return len(self.opening), 0
        blank = [each if each["role"] == "system" else each | {"content": _ANSWER} for each in prompt.content]
        frame, ids = self._ids([self.render(blank, prompt.origin)])[0], prompt.ids
        return shared_start(frame, ids), shared_start(frame[::-1], ids[::-1])

    def render(self, messages: Messages, origin: str, is_open: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{origin} is a chat prompt, but {self.tokenizer.name_or_path} has no chat template. "
                "Use an instruction-tuned model, or plain text without data.chat and data.system_prompt."
            )
        try:
            options = {"add_generation_prompt": is_open, **self.template_args, "tokenize": False}
            return self.tokenizer.apply_chat_template(messages, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise RefusedChatError(origin, first_line(error)) from error


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def decode_response(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, ids: TokenIds) -> str:
    """A response's text. After a text prompt, the two join up: the space between them is kept."""

    def decode(tokens: TokenIds) -> str:
        return tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    if isinstance(prompt.content, str):
        # Many tokenizers drop a text's leading space, so decode it behind the prompt's last tokens.
        tail = prompt.ids[-4:]
        before, joined = decode(tail), decode(tail + ids)
        if joined.startswith(before):
            return joined[len(before) :]
    return decode(ids)
