"""Finds the prompts that are over the length limit, and tokenises as few as it can to do so."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.columns import Record
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.prompts.store import batched
from lit_rlhf.rollout import Prompt

MEASURED_EXACTLY = 2048  # prompts at the start, so that `longest` is exact for a small file
_BATCH = 512
SEAM = 4  # tokens that may come of joining a message to its template
_PROBE = 2**17  # characters at the start of a huge prompt


class LengthCheck:
    """A token holds a byte or more, so a prompt with fewer bytes than the limit fits without being tokenised."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder, self.limit = encoder, encoder.max_tokens or math.inf
        self.longest = 0  # no prompt that is kept has more tokens
        self.has_chat = False
        self._frames: dict[tuple[object, ...], int] = {}  # the template's own tokens, by a prompt's roles and tools
        # Then any prompt might hold a token that the model lacks.
        self._measures_all = len(encoder.tokenizer) > encoder.vocabulary

    def fitting(self, records: Iterable[Record]) -> Iterator[Record]:
        """All but those to drop. At the end, it reports on the overlong ones."""
        seen, overlong, example = 0, 0, ""
        for batch in batched(records, _BATCH):
            lengths = self._lengths(batch, exactly=self._measures_all or seen < MEASURED_EXACTLY)
            seen += len(batch)
            if (longest := max(lengths)) > self.limit:
                over = [row for row, length in enumerate(lengths) if length > self.limit]
                count = "far more" if lengths[over[0]] == math.inf else lengths[over[0]]
                overlong, example = overlong + len(over), example or f"{batch[over[0]].origin} has {count}"
                if not self._cuts:
                    batch = [record for record, length in zip(batch, lengths, strict=True) if length <= self.limit]
                    longest = max((length for length in lengths if length <= self.limit), default=0)
            self.longest = max(self.longest, int(min(longest, self.limit)))
            yield from batch
        if overlong:
            problem = f"{overlong} of {seen} prompts are over the limit of {self.limit} tokens ({example})"
            if self.encoder.overlong == "refuse" or (overlong == seen and not self._cuts):
                raise UsageError(f"{problem}. Raise data.max_prompt_tokens, or lower data.max_new_tokens.")
            warn(f"{problem} and are {'cut' if self._cuts else 'left out'}.")

    @property
    def _cuts(self) -> bool:
        return self.encoder.overlong.startswith("cut")

    def _lengths(self, batch: list[Record], exactly: bool) -> list[float]:
        """Exact where it matters, and elsewhere a bound."""
        lengths = [math.inf] * len(batch) if exactly else list(map(self._bound, batch))
        doubtful = [row for row, length in enumerate(lengths) if length > self.limit or length == math.inf]
        for row in [row for row in doubtful if self._is_far_too_long(batch[row])]:
            doubtful.remove(row)
            lengths[row] = math.inf
        prompts = self.encoder.tokenise([Prompt.of(batch[row]) for row in doubtful])
        for row, prompt in zip(doubtful, prompts, strict=True):
            self.has_chat |= not isinstance(prompt.content, str)
            lengths[row] = len(prompt.ids) + self.encoder.most_image_tokens(prompt.images)
            if prompt.images and lengths[row] > self.limit:
                lengths[row] = len((prompt := self.encoder.expand(prompt)).ids)
            if self._cuts:
                self.encoder.cut(prompt)  # one that cannot be cut is reported now, and not in mid-run
        return lengths

    def _is_far_too_long(self, record: Record) -> bool:
        return not self._cuts and is_far_too_long(record.text, self.encoder.tokenizer, self.limit)

    def _bound(self, record: Record) -> float:
        if record.images or record.columns.get("tools"):
            return math.inf
        roles: tuple[str, ...] = ()
        size = 0
        if isinstance(record.content, str):
            size = _bytes(record.content)
        else:
            for message in record.content:
                if len(message) > 2:  # such as tool calls, which a template spells out
                    return math.inf
                roles, size = (*roles, message["role"]), size + _bytes(message["content"])
        kind = (*roles, id(self.encoder.tools(record.columns, record.origin)))
        if kind not in self._frames:  # this also shows whether the template takes these roles
            content = [{"role": role, "content": "a"} for role in roles] or "a"
            (frame,) = self.encoder.tokenise([Prompt(content, None, record.columns, record.origin)])
            self._frames[kind] = len(frame.ids) + SEAM * max(len(roles), 1)
            self.has_chat |= not isinstance(frame.content, str)
        return size + self._frames[kind]


def is_far_too_long(text: str, tokenizer: Any, limit: float) -> bool:
    """Judged by its start, since a tokenizer takes gigabytes for a text of some megabytes."""
    probe = max(_PROBE, 16 * limit)
    return len(text) >= 8 * probe and len(tokenizer.encode(text[: int(probe)], verbose=False)) > 2 * limit


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
