"""Turns prompts into the token ids that both the engine and the trainer use."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.images import IMAGE_MARK, ImageFile
from lit_rlhf.models.processor import Processor
from lit_rlhf.prompts.image_column import count_marks, mismatch, with_images_first
from lit_rlhf.prompts.reasoning import ReasoningFinder
from lit_rlhf.prompts.tool_column import Schemas, names_of, row_tools
from lit_rlhf.rollout import Messages, Prompt, TokenIds

OVERLONG_CHOICES = ("drop", "cut_left", "cut_right", "cut_middle", "refuse")
IMAGE_THREADS = 8
_BLANK = "\ue000"  # a private character, which stands in for what the user wrote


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
    tools: Callable[[Mapping[str, Any], str], Schemas | None] = row_tools  # from a row's columns and origin
    processor: Processor | None = None

    def encode(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With their `ids`, cut to `max_tokens`. Those to drop or refuse were found at the start.

        One with images is left for `encode_images`, which is work enough to be shared among the ranks.
        """
        texts = iter(self.tokenise([prompt for prompt in prompts if not prompt.images]))
        return [prompt if prompt.images else self.cut(next(texts)) for prompt in prompts]

    def encode_images(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The rest of `encode`. This is where images are first decoded."""
        with ThreadPoolExecutor(IMAGE_THREADS) as pool:
            return list(pool.map(lambda each: each if each.ids else self.cut(self.expand(each)), prompts))

    def tokenise(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """With their `ids`, however many. An image is one token so far."""
        prompts = [self._as_messages(prompt) for prompt in prompts]
        texts = [self._text(prompt, self.tools_of(prompt)) for prompt in prompts]
        encoded = []
        for prompt, ids in zip(prompts, self.ids(texts), strict=True):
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
            if self.processor is not None and not prompt.images:
                self.processor.check_text_row(ids, count_marks(prompt.content), prompt.origin)
            encoded.append(replace(prompt, ids=tuple(ids)))
        return encoded

    def expand(self, prompt: Prompt, tools: Schemas | None = None) -> Prompt:
        """With the `ids` that the model's processor gives it and its images."""
        prompt = self._as_messages(prompt)
        text = self._text(prompt, tools or self.tools_of(prompt))
        return replace(prompt, ids=self.require_processor().encode(text, prompt.images))

    def most_image_tokens(self, images: Sequence[ImageFile]) -> int:
        """A bound on what `expand` adds."""
        return sum(self.require_processor().most_tokens(image) for image in images)

    def require_processor(self) -> Processor:
        if self.processor is None:
            raise UsageError(f"{self.tokenizer.name_or_path} was given an image, but reads only text here.")
        return self.processor

    def cut(self, prompt: Prompt) -> Prompt:
        """Take tokens out of what the user wrote. The template's own stay, or the model would not know to answer."""
        ids, limit = prompt.ids, self.max_tokens
        if limit is None or len(ids) <= limit:
            return prompt
        if prompt.images:
            return self._cut_around_images(prompt, limit)
        head, tail = self._frame(prompt)
        if (room := limit - head - tail) < 1:
            raise _uncuttable(prompt, limit, "the template and system prompt", head + tail)
        head += self._kept_at_start(room)
        return replace(prompt, ids=ids[:head] + ids[len(ids) - (limit - head) :])

    def with_tools(self, prompt: Prompt, tools: Schemas | None) -> Prompt:
        """With the `ids` of messages that an episode has made, however many."""
        if prompt.images and not count_marks(prompt.content):
            prompt = replace(prompt, content=with_images_first(prompt.content, len(prompt.images), prompt.origin))
        if prompt.images:
            return self.expand(prompt, tools)
        prompt = self._as_messages(prompt)
        return replace(prompt, ids=tuple(self.ids([self._text(prompt, tools)])[0]))

    def tools_of(self, prompt: Prompt) -> Schemas | None:
        return self.tools(prompt.columns, prompt.origin)

    def plain_ids(self, text: str) -> list[int]:
        """What looks like a special token in it stays text."""
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    @cached_property
    def special_tokens(self) -> set[str]:
        return set(self.reasoning.special.values())

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))) or "(?!)")

    @cached_property
    def reasoning(self) -> ReasoningFinder:
        return ReasoningFinder(self.tokenizer, lambda messages, is_open: self.render(messages, "", is_open))

    def _kept_at_start(self, room: int) -> int:
        return {"cut_right": room, "cut_middle": room // 2}.get(self.overlong, 0)

    def _cut_around_images(self, prompt: Prompt, limit: int) -> Prompt:
        """In its text, which then goes through the processor again. Special tokens stay, and so all images do."""
        processor, ids = self.require_processor(), prompt.ids
        text, special = self._text(prompt, self.tools_of(prompt)), processor.hf_processor.tokenizer.added_tokens_decoder
        while (excess := len(ids) - limit) > 0:
            tokens = processor.hf_processor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            head, tail = self._frame(replace(prompt, ids=tuple(tokens.input_ids)))
            inner = list(zip(tokens.input_ids, tokens.offset_mapping, strict=True))[head : len(tokens.input_ids) - tail]
            spans = [span for token, span in inner if token not in special and span[0] < span[1]]
            if excess >= len(spans):
                raise _uncuttable(prompt, limit, "its images and the template", len(ids) - len(spans))
            first = self._kept_at_start(len(spans) - excess)
            gone = {at for span in spans[first : first + excess] for at in range(*span)}
            text = "".join(character for at, character in enumerate(text) if at not in gone)
            ids = processor.encode(text, prompt.images)
        return replace(prompt, ids=ids)

    def _text(self, prompt: Prompt, tools: Schemas | None) -> str:
        if isinstance(prompt.content, str):
            if tools:
                warn("The column 'tools' reaches the policy only through the chat template. Set data.chat.")
            return self.plain_text(prompt.content, prompt.images)
        text = self.render(prompt.content, prompt.origin, True, tools, prompt.images)
        if tools and names_of(tools)[0] not in text:
            warn("The chat template does not list tools, so the policy knows of them only what the prompt says.")
        return text

    def _as_messages(self, prompt: Prompt) -> Prompt:
        messages = prompt.content
        if isinstance(messages, str):
            is_chat = self.chat or (prompt.images and self.tokenizer.chat_template)
            if not is_chat and self.system_prompt is None:
                return prompt
            messages = [{"role": "user", "content": messages}]
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        return replace(prompt, content=messages)

    def ids(self, texts: list[str]) -> list[list[int]]:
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
        blank = [each if each["role"] == "system" else each | {"content": _BLANK} for each in prompt.content]
        frame, ids = self.ids([self.render(blank, prompt.origin, True, self.tools_of(prompt))])[0], prompt.ids
        return shared_start(frame, ids), shared_start(frame[::-1], ids[::-1])

    def plain_text(self, text: str, images: Sequence[ImageFile]) -> str:
        """For a model without a chat template, with its own mark for each image."""
        if not images:
            return text
        (processor := self.require_processor()).record_images(images)
        opening = self.tokenizer.decode(self.opening)
        return opening + text.removeprefix(opening).replace(IMAGE_MARK, processor.image_token)

    def render(
        self,
        messages: Messages,
        origin: str,
        is_open: bool = True,
        tools: Schemas | None = None,
        images: Sequence[ImageFile] = (),
    ) -> str:
        """`images` are the row's, of which these messages may hold only the first few."""
        if not images:
            return self._render(
                messages if self._takes_strings else list(map(_as_parts, messages)), origin, is_open, tools
            )
        (processor := self.require_processor()).record_images(images)
        text = self._render([_as_parts(each, IMAGE_MARK) for each in messages], origin, is_open, tools)
        if (marks := count_marks(messages)) > len(images):
            raise mismatch(origin, marks, len(images))
        if (shown := text.count(processor.image_token)) != marks:
            raise RefusedChatError(origin, f"it writes {processor.image_token} {shown} times for {marks} images")
        return text

    @cached_property
    def _takes_strings(self) -> bool:
        """Some vision-language models' templates read only lists of parts, and pass over a string in silence."""
        message = {"role": "user", "content": _BLANK}
        try:
            as_string, as_parts = (self._render([each], "", True, None) for each in (message, _as_parts(message)))
        except UsageError:
            return True
        return _BLANK in as_string or _BLANK not in as_parts

    def _render(self, messages: Messages, origin: str, is_open: bool, tools: Schemas | None) -> str:
        if not (self.tokenizer.chat_template or self.template_args.get("chat_template")):
            raise UsageError(
                f"{origin} is a chat prompt, but {self.tokenizer.name_or_path} has no chat template. "
                "Use an instruction-tuned model, or plain text without data.chat and data.system_prompt."
            )
        try:
            options = {"add_generation_prompt": is_open, **self.template_args, "tokenize": False}
            return self.tokenizer.apply_chat_template(messages, **options | ({"tools": tools} if tools else {}))
        except (TemplateError, TypeError, ValueError) as error:
            raise RefusedChatError(origin, first_line(error)) from error


def _as_parts(message: dict[str, Any], image_mark: str | None = None) -> dict[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    first, *others = text.split(image_mark) if image_mark else [text]
    parts = [{"type": "text", "text": first}] * bool(first or not others)
    for each in others:
        parts += [{"type": "image"}, *[{"type": "text", "text": each}] * bool(each)]
    return message | {"content": parts}


def _uncuttable(prompt: Prompt, limit: int, what: str, tokens: int) -> UsageError:
    return UsageError(
        f"{prompt.origin} cannot be cut to {limit} tokens, as {what} alone take {tokens}. Raise data.max_prompt_tokens."
    )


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
