"""Tokenises a prompt with its response, and marks the tokens that are the assistant's to write."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import NamedTuple

import numpy as np

from lit_rlhf.data.messages import Part
from lit_rlhf.errors import UsageError
from lit_rlhf.images import ImageFile
from lit_rlhf.prompts.encoding import PromptEncoder, RefusedChatError, shared_start
from lit_rlhf.prompts.image_column import count_marks
from lit_rlhf.rollout import Messages, Prompt

_SAID = "\ue000"  # a private character, which stands in for an answer
_REASONING = re.compile(r"\s*(?:<think>)?\s*(\S.*?)\s*</think>", re.DOTALL)


class Tokenised(NamedTuple):
    ids: np.ndarray
    is_trained: np.ndarray  # for each of them
    # Where it has images: those, which all lie before the first trained token, and the text for their processor.
    images: tuple[ImageFile, ...] = ()
    text: str = ""


class _Ending(NamedTuple):
    """How the chat template closes the assistant's last turn."""

    text: str  # all that follows the answer
    token: str | None  # the special token in that, if there is one


@dataclass(frozen=True)
class TurnEncoder:
    prompts: PromptEncoder
    stop_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        tokenizer = self.prompts.tokenizer
        if not tokenizer.is_fast or tokenizer.eos_token_id is None:
            lack = (
                "has no EOS token to end a response with" if tokenizer.is_fast else "does not say where its tokens lie"
            )
            raise UsageError(f"The tokenizer of {tokenizer.name_or_path} {lack}.")

    def sequences(self, row: Prompt, response: Part) -> list[Tokenised]:
        """Usually one. Where the template rewrites earlier turns, those get their own, as they were when written.

        So do those before a later image. The one with the last turn comes first. An image is one token so far.
        """
        if isinstance(row.content, str):
            assert isinstance(response, str)
            if row.images:
                prompt = self.prompts.plain_text(row.content, row.images)
                text = prompt + response + self.prompts.tokenizer.eos_token
                return [self._tokenised(text, [(len(prompt), len(text))], row.images)]
            return [self._plain(row.content, response)]
        assert not isinstance(response, str)
        messages, texts = [*row.content, *response], dict[tuple[str, int], list[tuple[int, int]]]()
        for at in reversed(range(len(row.content), len(messages))):
            if messages[at]["role"] == "assistant" and messages[at].get("weight") != 0:
                start, text = self._through_turn(row, messages[: at + 1])
                seen = count_marks(messages[:at]) if row.images else 0
                hosts = (later for later in texts if later[0].startswith(text) and later[1] == seen)
                texts.setdefault(next(hosts, (text, seen)), []).append((start, len(text)))
        return [self._tokenised(text, spans, row.images[:seen]) for (text, seen), spans in texts.items()]

    def expand(self, sequence: Tokenised) -> Tokenised:
        """With each image as many tokens as the model's processor makes it."""
        if not sequence.images:
            return sequence
        ids = np.array(self.prompts.require_processor().encode(sequence.text, sequence.images), dtype=np.int64)
        is_trained = np.concatenate([np.zeros(len(ids), bool), sequence.is_trained])[-len(ids) :]
        return Tokenised(ids, is_trained, sequence.images)

    def whole(self, row: Prompt, response: Part) -> np.ndarray:
        """As `ClassifierReward` gives it to a reward model."""
        tokenizer = self.prompts.tokenizer
        if isinstance(row.content, str):
            ids = tokenizer.encode(f"{row.content}{response}", verbose=False)
            return np.array(ids + [tokenizer.eos_token_id] * (ids[-1:] != [tokenizer.eos_token_id]))
        assert not isinstance(response, str)
        return self._tokenised(self._render(row, [*row.content, *response], is_open=False), []).ids

    @property
    def end_of_turn(self) -> int:
        """The token that a model which is trained on chats learns to stop with."""
        tokenizer = self.prompts.tokenizer
        return tokenizer.convert_tokens_to_ids(self._ending.token or tokenizer.eos_token)

    def _plain(self, prompt: str, response: str) -> Tokenised:
        text, opening = prompt + response, self.prompts.opening
        ids, is_trained, *_ = self._tokenised(text, [(len(prompt), len(text))])
        head = opening * (ids[: len(opening)].tolist() != opening)
        tail = [eos := self.prompts.tokenizer.eos_token_id] * (not response or ids[-1:].tolist() != [eos])
        marks = np.concatenate([np.zeros(len(head), bool), is_trained, np.ones(len(tail), bool)])
        return Tokenised(np.concatenate([head, ids, tail]).astype(np.int64), marks)

    def _through_turn(self, row: Prompt, messages: Messages) -> tuple[int, str]:
        """The text up to the end of the last message, and where in it the model would have begun to write."""
        asked, text = self._render(row, messages[:-1], is_open=True), self._render(row, messages, is_open=False)
        said, ending = messages[-1]["content"], self._ending
        if (thought := _REASONING.match(said)) and thought[1] not in text:  # DeepSeek-R1's template drops it
            is_opened = asked.rstrip().endswith("<think>")
            text = asked + (said.lstrip().removeprefix("<think>").lstrip() if is_opened else said) + ending.text
        elif messages[-1].get("tool_calls") or said.strip() not in text:
            self._require_shown(row, messages, text)
        start = len(asked) if text.startswith(asked) else shared_start(asked, text)
        if ending.token is None:
            return start, text.removesuffix(ending.text) + self.prompts.tokenizer.eos_token
        if (closed_at := text.rfind(ending.token, start)) < 0:  # a tool call may have another
            return start, text
        end = closed_at + len(ending.token)
        return start, text[: len(text) - len(text[end:].lstrip())]

    def _require_shown(self, row: Prompt, messages: Messages, text: str) -> None:
        """Or the model would be taught to answer with nothing."""
        *earlier, last = messages
        calls = bool(last.get("tool_calls"))
        without = (
            {key: value for key, value in last.items() if key != "tool_calls"} if calls else last | {"content": ""}
        )
        if self._render(row, [*earlier, without], is_open=False) == text:
            raise RefusedChatError(row.origin, f"it does not show the assistant's {'tool calls' if calls else 'text'}")

    @cached_property
    def _ending(self) -> _Ending:
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _SAID}]
        text, tokenizer = (
            self.prompts.render(exchange, "A trial chat", False).rpartition(_SAID)[2],
            self.prompts.tokenizer,
        )
        added = {token: each.content for token, each in tokenizer.added_tokens_decoder.items() if each.content.strip()}
        ids = dropwhile(lambda token: token not in added, tokenizer.encode(text, add_special_tokens=False))
        # Of several in a row, the first may close each part of a turn, its reasoning too.
        closers = [token for token in takewhile(added.__contains__, ids) if added[token] in text]
        closers.sort(key=lambda token: token not in self.stop_ids)
        return _Ending(text, added[closers[0]] if closers else None)

    def _render(self, row: Prompt, messages: Messages, is_open: bool) -> str:
        arguments = {**self.prompts.template_args, **row.columns.get("template", {})}
        prompts = (
            self.prompts if arguments == self.prompts.template_args else replace(self.prompts, template_args=arguments)
        )
        return prompts.render(messages, row.origin, is_open, images=row.images)

    def _tokenised(self, text: str, spans: list[tuple[int, int]], images: tuple[ImageFile, ...] = ()) -> Tokenised:
        encoded = self.prompts.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = np.array([end for _, end in encoded["offset_mapping"]], dtype=np.int64)
        is_trained = np.zeros(len(ends), dtype=bool)
        for start, end in spans:
            is_trained |= (start < ends) & (ends <= end)
        return Tokenised(np.array(encoded["input_ids"], dtype=np.int64), is_trained, images, text * bool(images))
