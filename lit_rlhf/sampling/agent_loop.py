"""An agent loop runs one episode for the collector. The simplest is a single turn."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from lit_rlhf.engines import Completion, Request, Sampling
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.rollout import Prompt, Sample, Versions
from lit_rlhf.sampling.settings import without_stop_token
from lit_rlhf.tools.main_thread import MainThreadQueue


class EpisodeStart(NamedTuple):
    prompt: Prompt
    seed: int
    sampling: Sampling
    group: int = 0


class Answer(NamedTuple):
    """The engine's, to one request."""

    completion: Completion
    versions: Versions


class Response(NamedTuple):
    sample: Sample
    logprobs: Sequence[float]  # each token's in the engine; 0 for one that was added
    versions: Versions = ()
    environment: Any = None
    kept: Sequence[tuple[int, Tensor | None]] = ()  # for each turn, where it starts and its `Completion.kept`
    experts: Tensor | None = None  # as in a `Completion`


Ask = Callable[[Request, Sampling], Awaitable[Answer]]


class AgentLoop:
    has_turns = False

    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder, self.main_thread = encoder, MainThreadQueue()

    async def __call__(self, start: EpisodeStart, ask: Ask, held: ExitStack) -> Response:
        """`held` closes once the batch has been scored, or discarded."""
        done, versions = await ask(Request(start.prompt.ids, start.seed), start.sampling)
        said = without_stop_token(done.ids, start.sampling)
        text = decode_response(self.encoder.tokenizer, start.prompt, said)
        tagged = self.encoder.reasoning(start.prompt, said, text)
        sample = Sample(start.prompt, text, done.ids, done.finish_reason == "length", with_think_tags=tagged)
        return Response(sample, done.logprobs, versions, kept=[(0, done.kept)], experts=done.experts)
