"""Leaves out the rows that cannot be learnt from, and names them. It tokenises as few as it can."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from lit_rlhf.data.layouts import flaw
from lit_rlhf.data.messages import Part
from lit_rlhf.data.sequences import RowEncoder
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.columns import Record
from lit_rlhf.prompts.encoding import RefusedChatError
from lit_rlhf.prompts.lengths import MEASURED_EXACTLY, SEAM, is_far_too_long
from lit_rlhf.rollout import Prompt

OVERLONG_CHOICES = ("drop", "cut", "refuse")
NAMED_ROWS = 5


class Screening:
    """Of one split. A token holds a byte or more, so a row with fewer bytes than the limit fits."""

    def __init__(self, encoder: RowEncoder, overlong: str, split: str) -> None:
        self.encoder, self.overlong, self.split = encoder, overlong, split
        self.limit = encoder.max_tokens or math.inf
        self.longest = 0  # of the sequences that were measured
        self.digest, self.has_chat = 0, False
        self._seen, self._kept, self._refusal = 0, 0, ""
        self._counts: Counter[str] = Counter()
        self._origins: dict[str, list[str]] = defaultdict(list)
        self._frames: dict[tuple[str, ...], int] = {}  # the template's own tokens, by the roles of a row

    def __call__(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self._seen += 1
            self.digest = zlib.crc32(ascii((record.content, record.ground_truth)).encode(), self.digest)
            for image in record.images:
                self.digest = zlib.crc32(ascii(Path(image.path).name).encode(), self.digest)
            if problem := flaw(record) or self._problem(record):
                self._note(f"{problem}, and are left out", record)
                continue
            self._kept, self.has_chat = self._kept + 1, self.has_chat or not isinstance(record.content, str)
            yield record
        self._report()

    def _problem(self, record: Record) -> str | None:
        try:
            return self._length_problem(record)
        except RefusedChatError as error:
            self._refusal = self._refusal or error.reason
            return f"are refused by the chat template (the first as {self._refusal!r:.200})"

    def _length_problem(self, record: Record) -> str | None:
        too_long, tokenizer = f"are over the limit of {self.limit} tokens", self.encoder.turns.prompts.tokenizer
        if self._kept >= MEASURED_EXACTLY and self._bound(record) <= self.limit:
            return None
        is_huge = self.overlong != "cut" and is_far_too_long(_text(record), tokenizer, self.limit)
        sequences = [] if is_huge else self.encoder.uncut(Prompt.of(record))
        bound = self.encoder.turns.prompts.most_image_tokens
        length = max((len(each.ids) + bound(each.images) for each in sequences), default=math.inf)
        if sequences and record.images and length > self.limit:
            sequences = list(map(self.encoder.turns.expand, sequences))
            length = max(len(each.ids) for each in sequences)
        if length > self.limit and self.overlong == "refuse":
            raise UsageError(f"{record.origin} is over the limit of {self.limit} tokens. Raise data.max_tokens.")
        if length > self.limit and self.overlong == "drop":
            return too_long
        if not any(each.is_trained[1 : self.encoder.max_tokens].any() for each in sequences):
            return "have nothing to train on" + f" within {self.limit} tokens" * (length > self.limit)
        cuts = [each.ids[: self.encoder.max_tokens].tolist() for each in sequences]
        if self.encoder.of_pairs and cuts[0] == cuts[1]:
            return "have equal sides" + f" within {self.limit} tokens" * (length > self.limit)
        if length > self.limit:
            self._note(f"{too_long}, and are cut", record)
        self.longest = max(self.longest, int(min(length, self.limit)))
        return None

    def _bound(self, record: Record) -> float:
        parts: list[Part] = [record.content, *record.ground_truth]
        messages = [message for part in parts if not isinstance(part, str) for message in part]
        if record.columns["template"] or any(len(message) > 2 for message in messages):
            return math.inf  # tools and their calls, which a template spells out
        prompts = self.encoder.turns.prompts
        if record.images and len(record.images) > prompts.require_processor().most_images:
            return math.inf  # the processor learns of them as they are tokenised
        roles = tuple(message["role"] for message in messages)
        if roles not in self._frames:  # this also shows whether the template takes these roles
            prompt, *responses = ("a " if isinstance(p, str) else [m | {"content": "a"} for m in p] for p in parts)
            frame = self.encoder.uncut(Prompt(prompt, responses, record.columns, record.origin))
            self._frames[roles] = max(len(each.ids) for each in frame) + SEAM * (len(roles) + 1)
        return self._frames[roles] + len(_text(record).encode()) + prompts.most_image_tokens(record.images)

    def _note(self, problem: str, record: Record) -> None:
        self._counts[problem] += 1
        if len(self._origins[problem]) < NAMED_ROWS:
            self._origins[problem].append(record.origin)

    def _report(self) -> None:
        sentences = [
            f"{count:,} of {self._seen:,} {self.split} rows {problem}: {'; '.join(self._origins[problem])}"
            + ("." if count <= NAMED_ROWS else f"; and {count - NAMED_ROWS:,} more.")
            for problem, count in self._counts.items()
        ]
        if self._seen and not self._kept:
            raise UsageError(f"No {self.split} row is left. {' '.join(sentences)}")
        for sentence in sentences:
            warn(sentence)


def _text(record: Record) -> str:
    """The prompt and the longer response, without roles."""
    texts = [
        part if isinstance(part, str) else "".join(message["content"] for message in part)
        for part in (record.content, *record.ground_truth)
    ]
    return texts[0] + max(texts[1:], key=lambda text: len(text.encode()))
