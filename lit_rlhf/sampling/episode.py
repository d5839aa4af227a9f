"""What a user's rollout function works with: one response, built turn by turn in token ids."""

import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from lit_rlhf.engines import Completion, Request, Sampling
from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.prompts.batches import derive_seed
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.rollout import Prompt, Sample, TokenIds
from lit_rlhf.sampling.settings import stop_strings, without_stop_token

Ask = Callable[[Request, Sampling], Awaitable[Completion]]


class OutOfTokens(BaseException):
    """Ends an episode that has used up max_new_tokens. Not an `Exception`, which its function might catch."""


@dataclass(frozen=True)
class Turn:
    """What the policy wrote in one call of `Episode.generate`."""

    text: str  # with a stop string, if one ended it, but without a stop token
    ids: TokenIds
    truncated: bool  # whether a limit of tokens ended it


class Episode:
    """One response in the making. Tokens are only ever added, so the trainer sees the very ids that were sampled.

    Attributes:
        prompt: The row, with its `content` and `ground_truth`.
        columns: A copy of the row's other columns. The rewards get it, with whatever is added to it.
        tokenizer: The policy's.
        random: A random stream of this episode's own, which follows the run's seed.
        ids: The response so far.
    """

    def __init__(self, prompt: Prompt, seed: int, sampling: Sampling, encoder: PromptEncoder, ask: Ask) -> None:
        self.prompt, self.tokenizer, self.random = prompt, encoder.tokenizer, Random(seed)
        self.columns = deepcopy(dict(prompt.columns))  # the prompt's other episodes change theirs
        self.ids: TokenIds = ()
        self._seed, self._sampling, self._encoder, self._ask = seed, sampling, encoder, ask
        self._logprobs: list[float] = []
        self._from_policy: list[bool] = []
        self._turns, self._truncated, self._is_generating = 0, False, False

    @property
    def tokens_left(self) -> int:
        """Of max_new_tokens, which the policy's tokens and the added ones share."""
        return self._sampling.max_new_tokens - len(self.ids)

    @property
    def text(self) -> str:
        """The response so far, as the rewards will read it."""
        return decode_response(self.tokenizer, self.prompt, without_stop_token(self.ids, self._sampling))

    async def generate(self, stop: str | Sequence[str] = (), max_new_tokens: int | None = None) -> Turn:
        """Let the policy go on, up to a stop token or a `stop` string. With no token left, the episode ends here."""
        require_positive(max_new_tokens=max_new_tokens)
        stops = stop_strings(stop)
        self._require_idle()
        if not self.tokens_left:
            self._truncated = True
            raise OutOfTokens
        limit = min(self.tokens_left, max_new_tokens or self.tokens_left)
        sampling = replace(self._sampling, max_new_tokens=limit, stop_strings=self._sampling.stop_strings + stops)
        seed = derive_seed(self._seed, self._turns) if self._turns else self._seed

        self._is_generating = True
        try:
            done = await self._ask(Request(self.prompt.ids + self.ids, seed), sampling)
        finally:
            self._is_generating = False
        self._extend(done.ids, done.logprobs)
        self._turns, self._truncated = self._turns + 1, done.finish_reason == "length"
        text = self.tokenizer.decode(list(without_stop_token(done.ids, sampling)), clean_up_tokenization_spaces=False)
        return Turn(text, done.ids, self._truncated)

    def add(self, output: str | Iterable[int]) -> None:
        """Add text or token ids, such as a tool's output. The policy reads them, but is not trained on them."""
        self._require_idle()
        plainly = {"add_special_tokens": False, "split_special_tokens": True}  # a tool's "<|im_end|>" ends no message
        tokens = self.tokenizer(output, verbose=False, **plainly).input_ids if isinstance(output, str) else output
        try:
            ids = tuple(map(operator.index, tokens))
        except TypeError as error:
            raise UsageError(f"episode.add takes text or a list of token ids, not {output!r:.40}.") from error
        if unknown := [token for token in ids if not 0 <= token < self._encoder.vocabulary]:
            raise UsageError(f"episode.add got the token id {unknown[0]}, which the model does not have.")
        self._truncated |= len(ids) > self.tokens_left
        self._extend(ids[: self.tokens_left], None)

    def add_message(self, role: str, content: str, **fields: Any) -> None:
        """End the policy's message, add this one through the chat template, and open the policy's next."""
        self.add_messages([{"role": role, "content": content, **fields}])

    def add_messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """As `add_message`, for several at once, such as the results of parallel tool calls."""
        ids = self._encoder.between_answers(self.prompt, [dict(message) for message in messages])
        has_closed = without_stop_token(self.ids, self._sampling) != self.ids
        closing = next((place for place, token in enumerate(ids[:2]) if token in self._sampling.stop_ids), None)
        self.add(ids[closing + 1 :] if has_closed and closing is not None else ids)

    def finished(self) -> tuple[Sample, Sequence[float]]:
        """The sample, and each token's log-prob: 0 for an added one."""
        prompt = replace(self.prompt, columns=self.columns)
        if not self._turns:
            raise UsageError("it let the policy write nothing. It must await episode.generate() while tokens are left.")
        tagged = self._encoder.reasoning(prompt, without_stop_token(self.ids, self._sampling), self.text)
        sample = Sample(prompt, self.text, self.ids, self._truncated, tuple(self._from_policy), self._turns, tagged)
        return sample, self._logprobs

    def _extend(self, ids: TokenIds, logprobs: Sequence[float] | None) -> None:
        self.ids += ids
        self._logprobs += [0.0] * len(ids) if logprobs is None else logprobs
        self._from_policy += [logprobs is not None] * len(ids)

    def _require_idle(self) -> None:
        if self._is_generating:
            raise UsageError("An episode is one sequence. Await episode.generate() before the next call on it.")
