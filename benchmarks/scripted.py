"""An engine that answers at once, with random tokens, for measuring all that comes after sampling."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.balance import log_normal_lengths
from lit_rlhf.engines import Completion, Engine, Request, Sampling

SPECIAL_TOKENS = 3


class Scripted(Engine):
    """Its log-probs are made up too, so the module needs a high `max_engine_kl`."""

    def __init__(self, mean_length: int, vocabulary: int) -> None:
        self.mean_length, self.vocabulary = mean_length, vocabulary

    def start(self, *_: Any) -> None: ...

    def load_weights(self, weights: Any) -> None: ...

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        stream, completions = torch.Generator().manual_seed(0), []
        for length in log_normal_lengths(len(requests), self.mean_length, seed=0):
            shape = (min(length, sampling.max_new_tokens),)
            ids = torch.randint(SPECIAL_TOKENS, self.vocabulary, shape, generator=stream)
            logprobs = -torch.rand(shape, generator=stream)
            completions.append(Completion(tuple(ids.tolist()), tuple(logprobs.tolist()), "stop"))
        return completions
