"""What a user's rollout function works with: one response, built turn by turn in token ids."""

import operator
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from torch import Tensor

from lit_rlhf.engines import Request
from lit_rlhf.engines.base import continued
from lit_rlhf.errors import UsageError, require_positive, warn
from lit_rlhf.prompts.batches import derive_seed
from lit_rlhf.prompts.between_turns import TurnWriter
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.prompts.tool_column import Schemas
from lit_rlhf.rollout import Messages, Sample, TokenIds
from lit_rlhf.sampling.agent_loop import Ask, EpisodeStart, Response
from lit_rlhf.sampling.settings import stop_strings, without_stop_token

_LONGEST_TOKEN = 256  # characters. A huge output is cut by this before it is tokenised


class OutOfTokens(BaseException):
    """Ends an episode that has used up its tokens or turns. Not an `Exception`, which its function might catch."""


@dataclass(frozen=True)
class Turn:
    """What the policy wrote in one call of `Episode.generate`."""

    text: str  # with a stop string, if one ended it, but without a stop token
    ids: TokenIds
    truncated: bool  # whether a limit of tokens ended it


@dataclass(frozen=True)
class EpisodeConfig:
    """What all episodes of a run share."""

    encoder: PromptEncoder
    longest: int  # tokens in a prompt and its response
    max_turns: int | None = None
    serve: Callable[["Episode"], Awaitable[str]] | None = None


@dataclass(frozen=True)
class _Added:
    """The messages since the policy last wrote, and how the episode stood before them."""

    messages: Messages
    notes: Messages
    tokens: int
    entries: int
    history: Messages


class Episode:
    """One response in the making. Sampled tokens never change, so the trainer sees the very ids that were sampled.

    Attributes:
        prompt: The row, with its `content` and `ground_truth`.
        columns: A copy of the row's other columns. What is added to it reaches a reward function as an argument, which
            needs a default.
        tokenizer: The policy's.
        random: A random stream of this episode's own, which follows the run's seed.
        ids: The response so far.
        tools: The JSON schemas that the prompt shows.
        turns: How often the policy has written.
    """

    def __init__(self, start: EpisodeStart, rules: EpisodeConfig, ask: Ask) -> None:
        self.prompt, self.tokenizer, self.random = start.prompt, rules.encoder.tokenizer, Random(start.seed)
        self.columns = deepcopy(dict(start.prompt.columns))  # the prompt's other episodes change theirs
        self.ids: TokenIds = ()
        self.tools, self.turns = rules.encoder.tools_of(start.prompt), 0
        self.messages: Messages | None = None  # the response as a chat, kept by whatever parses its calls
        self._seed, self._sampling, self._rules, self._ask = start.seed, start.sampling, rules, ask
        self._logprobs: list[float] = []
        self._from_policy: list[bool] = []
        self._kept: list[tuple[int, Tensor | None]] = []
        self._experts: Tensor | None = None
        self._versions: Counter[int] = Counter()
        self.transcript: Messages = []
        self._history: Messages = []
        self._added: _Added | None = None
        self._truncated = self._is_generating = False
        if self.prompt.row_content is not None:  # a callback's experiment runs a stored prompt again
            self.set_prompt(self.prompt.row_content, self.tools)

    @property
    def tokens_left(self) -> int:
        """Of max_new_tokens, which the policy's tokens and the added ones share."""
        return min(self._sampling.max_new_tokens, self._rules.longest - len(self.prompt.ids)) - len(self.ids)

    @property
    def has_turns_left(self) -> bool:
        return self._rules.max_turns is None or self.turns < self._rules.max_turns

    @property
    def text(self) -> str:
        """The response so far, as the rewards will read it."""
        return decode_response(self.tokenizer, self.prompt, without_stop_token(self.ids, self._sampling))

    async def address(self) -> str:
        """The `base_url` for an OpenAI client. Its chat completions are this episode's turns, until it ends."""
        assert self._rules.serve is not None
        return await self._rules.serve(self)

    def set_prompt(self, content: str | Messages, tools: Schemas | None = None) -> None:
        """Before the first turn, replace the row's prompt with these messages, and the tools that it shows."""
        if self.ids:
            raise UsageError("An episode's prompt can be set only before its first token.")
        row = self.prompt.content if self.prompt.row_content is None else self.prompt.row_content
        prompt = self._rules.encoder.with_tools(replace(self.prompt, content=content, row_content=row), tools)
        ids, room = prompt.ids, self._rules.longest - self._sampling.max_new_tokens
        if len(ids) >= self._rules.longest:
            if self._rules.encoder.overlong == "refuse":
                raise UsageError(f"its prompt has grown to {len(ids)} tokens. Raise data.max_prompt_tokens.")
            warn("An episode's own prompt is too long, and its middle is cut out. Raise data.max_prompt_tokens.")
            if prompt.images:
                prompt = replace(self._rules.encoder, max_tokens=room, overlong="cut_middle").cut(prompt)
            else:
                prompt = replace(prompt, ids=ids[: room // 2] + ids[room // 2 - room :])
        elif len(ids) > room:
            warn("An episode's own prompt leaves its response less than max_new_tokens. Raise data.max_prompt_tokens.")
        self.prompt, self.tools = prompt, tools

    async def generate(self, stop: str | Sequence[str] = (), max_new_tokens: int | None = None) -> Turn:
        """Let the policy go on, up to a stop token or a `stop` string. With no token or turn left, the episode ends."""
        require_positive(max_new_tokens=max_new_tokens)
        stops = stop_strings(stop)
        self._require_idle()
        if not (self.tokens_left and self.has_turns_left):
            self._truncated |= not self.tokens_left
            raise OutOfTokens
        limit = min(self.tokens_left, max_new_tokens or self.tokens_left)
        sampling = replace(self._sampling, max_new_tokens=limit, stop_strings=self._sampling.stop_strings + stops)
        seed = derive_seed(self._seed, self.turns) if self.turns else self._seed

        self._is_generating = True
        try:
            done, versions = await self._ask(Request(self.prompt.ids + self.ids, seed), sampling)
        finally:
            self._is_generating = False
        self._kept.append((len(self.ids), done.kept))
        self._experts = continued(self._experts, done.experts)
        self._extend(done.ids, done.logprobs)
        for version, tokens in versions:
            self._versions[version] += tokens
        self.turns, self._truncated = self.turns + 1, done.finish_reason == "length"
        text = self.tokenizer.decode(list(without_stop_token(done.ids, sampling)), clean_up_tokenization_spaces=False)
        self.transcript.append({"role": "assistant", "text": text, "tokens": len(done.ids)})
        return Turn(text, done.ids, self._truncated)

    def add(self, output: str | Iterable[int]) -> None:
        """Add text or token ids, which the policy reads but is not trained on. Text never becomes a special token."""
        self._require_idle()
        encoder = self._rules.encoder
        tokens = encoder.plain_ids(self._within_reason(output)) if isinstance(output, str) else output
        try:
            ids = tuple(map(operator.index, tokens))
        except TypeError as error:
            raise UsageError(f"episode.add takes text or a list of token ids, not {output!r:.40}.") from error
        if unknown := [token for token in ids if not 0 <= token < encoder.vocabulary]:
            raise UsageError(f"episode.add got the token id {unknown[0]}, which the model does not have.")
        ids = self._add(ids)
        self.transcript.append({"role": "added", "text": self.tokenizer.decode(list(ids)), "tokens": len(ids)})

    def add_message(self, role: str, content: str, **fields: Any) -> None:
        """End the policy's message, add this one through the chat template, and open the policy's next."""
        self.add_messages([{"role": role, "content": content, **fields}])

    def add_messages(self, messages: Sequence[Mapping[str, Any]], notes: Sequence[Mapping[str, Any]] = ()) -> None:
        """As `add_message`, for several at once. `notes` has, for each, what the report should show beside it."""
        self._require_idle()
        new = [{**message, "content": self._within_reason(message.get("content"))} for message in messages]
        earlier = self._added or _Added([], [], len(self.ids), len(self.transcript), self._history)
        noted = [dict(note) for note in notes] or [{} for _ in new]
        added = replace(earlier, messages=earlier.messages + new, notes=earlier.notes + noted)
        writer = TurnWriter(self._rules.encoder, self.prompt, self.tools, self._sampling.stop_ids)
        between = writer.between(added.history, added.messages)

        # Messages that were added just before are written again with these, with no empty answer between them.
        self.ids = self.ids[: added.tokens]
        del self._logprobs[added.tokens :], self._from_policy[added.tokens :], self.transcript[added.entries :]
        has_closed = bool(self.ids) and self.ids[-1] in {*self._sampling.stop_ids, *between.closing[-1:]}
        ids = self._add((*(() if has_closed else between.closing), *between.rest))
        self._added, self._history = added, between.history
        for message, note in zip(added.messages, added.notes, strict=True):
            entry = {"role": message["role"], "text": str(message["content"])}
            entry |= {"name": message["name"]} if "name" in message else {}
            self.transcript.append(entry | ({"tokens": len(ids)} if len(added.messages) == 1 else {}) | note)

    def finished(self) -> Response:
        prompt = replace(self.prompt, columns=self.columns)
        if not self.turns:
            raise UsageError("it let the policy write nothing. It must await episode.generate() while tokens are left.")
        text = self.text
        tagged = self._rules.encoder.reasoning(prompt, without_stop_token(self.ids, self._sampling), text)
        turns = tuple(self._from_policy), self.turns, tagged, self.transcript, self.messages
        sample = Sample(prompt, text, self.ids, self._truncated, *turns)
        return Response(sample, self._logprobs, tuple(self._versions.items()), kept=self._kept, experts=self._experts)

    def _within_reason(self, output: Any) -> Any:
        if not isinstance(output, str):
            return output
        # Half of a character, as from a broken decoding, would stop the tokenizer.
        return output[: (self.tokens_left + 1) * _LONGEST_TOKEN].encode(errors="replace").decode()

    def _add(self, ids: TokenIds) -> TokenIds:
        """Gives those that had room."""
        if not set(self._sampling.truncation.banned).isdisjoint(ids):
            raise UsageError("it added an image, or the model's placeholder for one. Only the prompt can hold images.")
        self._truncated |= len(ids) > self.tokens_left
        ids = ids[: self.tokens_left]
        self._extend(ids, None)
        return ids

    def _extend(self, ids: TokenIds, logprobs: Sequence[float] | None) -> None:
        self.ids += ids
        self._logprobs += [0.0] * len(ids) if logprobs is None else logprobs
        self._from_policy += [logprobs is not None] * len(ids)
        self._added = None

    def _require_idle(self) -> None:
        if self._is_generating:
            raise UsageError("An episode is one sequence. Await episode.generate() before the next call on it.")
