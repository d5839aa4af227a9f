"""Turns rows into the sequences of a flat batch."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lit_rlhf.batch import Batch, TokenIds
from lit_rlhf.data.turns import Tokenised, TurnEncoder
from lit_rlhf.errors import UsageError
from lit_rlhf.images import MultimodalIds
from lit_rlhf.models.loading import pad_token_id
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.encoding import IMAGE_THREADS, RefusedChatError
from lit_rlhf.prompts.image_column import count_marks
from lit_rlhf.rollout import Prompt
from lit_rlhf.supervised_batch import SupervisedBatch


class _Outline(NamedTuple):
    """What every rank knows of a sequence."""

    prompt: TokenIds
    length: int
    trained_tokens: int
    holder: int
    origin: str
    numbers: dict[str, float]


@dataclass(frozen=True)
class RowEncoder:
    turns: TurnEncoder
    of_pairs: bool
    is_scored: bool  # by a reward model, which gives one output for a whole sequence
    max_tokens: int | None = None

    def uncut(self, row: Prompt) -> list[Tokenised]:
        """A demonstration's sequences, or a pair's two. An image is one token so far.

        A row's `content` is its prompt, and its `ground_truth` the completion or the two sides.
        """
        if row.images and self.is_scored:
            raise UsageError(f"{row.origin} has an image, and a reward model reads only text. DPO takes such pairs.")
        if self.is_scored:
            sequences = [
                Tokenised(ids := self.turns.whole(row, side), np.ones(len(ids), bool)) for side in row.ground_truth
            ]
        else:
            sequences = [sequence for side in row.ground_truth for sequence in self.turns.sequences(row, side)]
        if self.of_pairs and len(sequences) > 2:
            raise RefusedChatError(row.origin, "it rewrites earlier turns, so a side must have one answer only")
        if (largest := max(each.ids.max() for each in sequences)) >= (vocabulary := self.turns.prompts.vocabulary):
            raise UsageError(f"{row.origin} has the token id {largest}, but the model embeds only {vocabulary}.")
        if (processor := self.turns.prompts.processor) is not None and not row.images:
            ids = np.concatenate([each.ids for each in sequences])
            processor.check_text_row(ids, count_marks(row.content), row.origin)
        return sequences

    def __call__(self, row: Prompt) -> list[Tokenised]:
        whole, limit = map(self.turns.expand, self.uncut(row)), self.max_tokens
        cut = [Tokenised(each.ids[:limit], each.is_trained[:limit], each.images) for each in whole]
        cut = [each for each in cut if each.is_trained.any() or not each.images]  # or it may end within an image
        return list(map(self._scored_at_end, cut)) if self.is_scored else cut

    def collate(self, rows: Sequence[Prompt]) -> SupervisedBatch:
        """Every rank passes all rows, and tokenises its share."""
        watch, responses = Stopwatch(torch.device("cpu")), [Tokenised(np.zeros(0, np.int64), np.zeros(0, bool))]

        def encode_share() -> list[_Outline]:
            outlines = []
            for row, sequences in zip(share := ranks.own_share(rows), self._each(share), strict=True):
                for (ids, is_trained, images, _), start in zip(sequences, self._prompt_lengths(sequences), strict=True):
                    responses.append(Tokenised(ids[start:], is_trained[start:]))
                    sizes = len(ids) - start, int(is_trained[start:].sum())
                    prompt = MultimodalIds(ids[:start].tolist(), images) if images else tuple(ids[:start].tolist())
                    outlines.append(_Outline(prompt, *sizes, ranks.rank(), row.origin, row.columns["numbers"]))
            return outlines

        with watch("tokenising"):
            prompts, lengths, counts, holders, origins, numbers = zip(*ranks.join(encode_share), strict=True)
        ids = torch.from_numpy(np.concatenate([each.ids for each in responses]))
        mask = torch.from_numpy(np.concatenate([each.is_trained for each in responses]))
        batch = Batch(prompts, lengths, holders, ids, mask, together=2 if self.of_pairs else 1)
        columns = {name: torch.tensor([each[name] for each in numbers]) for name in numbers[0]}
        return SupervisedBatch(batch, origins, torch.tensor(counts), columns, watch.seconds)

    def _each(self, rows: Sequence[Prompt]) -> list[list[Tokenised]]:
        """Decoding and resizing images takes far longer than the text, and lets other threads run."""
        with ThreadPoolExecutor(IMAGE_THREADS if any(row.images for row in rows) else 1) as pool:
            return list(pool.map(self, rows))

    def _scored_at_end(self, sequence: Tokenised) -> Tokenised:
        """transformers reads the last token that is no padding. Here an output belongs to the token after it."""
        is_read = sequence.ids != pad_token_id(self.turns.prompts.tokenizer)
        length = int(max(np.flatnonzero(is_read), default=0)) + 1
        return Tokenised(np.append(sequence.ids[:length], 0), np.arange(length + 1) == length)

    def _prompt_lengths(self, sequences: list[Tokenised]) -> list[int]:
        """A prompt has no trained token, and nothing predicts a first one. What a pair shares is computed once."""
        starts = [int(min(np.flatnonzero(each.is_trained), default=len(each.ids) - 1)) for each in sequences]
        if self.of_pairs:
            chosen, rejected = (each.ids[: min(starts)] for each in sequences)
            starts = [int(min(np.flatnonzero(chosen != rejected), default=min(starts)))] * 2
        return [max(start, 1) for start in starts]
