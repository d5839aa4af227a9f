"""Draws the next token from logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.truncation import list_kept


class TokenSampler:
    """The tokens drawn so far for a batch of requests, each from a random stream of its own."""

    def __init__(
        self, requests: Sequence[Request], sampling: Sampling, device: torch.device, decode: Callable[[list[int]], str]
    ) -> None:
        self.sampling, self.decode = sampling, decode
        streams = [torch.Generator().manual_seed(request.seed) for request in requests]
        uniform = torch.stack([torch.rand(sampling.max_new_tokens, generator=stream) for stream in streams])
        # In (0, 1], so that no draw can land on a token of probability 0.
        self.quantiles = (1 - uniform).to(device)
        self.ids = torch.zeros_like(self.quantiles, dtype=torch.long)
        self.logprobs = torch.zeros_like(self.quantiles)
        self.list_width = sampling.list_width if sampling.temperature else 0
        self.kept = torch.zeros((*self.ids.shape, self.list_width), dtype=torch.int32, device=device)
        self.stop_ids = torch.tensor(sorted(sampling.stop_ids), dtype=torch.long, device=device)
        self.stopped_at = torch.zeros(len(requests), dtype=torch.long, device=device)  # a length, or 0
        self.step = 0

    def draw(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Draw and record the next token of the requests in `rows`. [rows, vocabulary] -> [rows]"""
        logprobs = (logits.float() / (self.sampling.temperature or 1.0)).log_softmax(-1)
        if self.sampling.temperature == 0:
            for token in self.sampling.truncation.banned:
                logprobs[:, token] = -torch.inf
            tokens, kept_mass = logprobs.argmax(-1, keepdim=True), logprobs.new_ones(1, 1)
        else:
            probs = self.sampling.truncation(logprobs.exp())
            cumulative = probs.cumsum(-1)
            kept_mass = cumulative[:, -1:]
            if self.list_width:
                likeliest, ids = probs.topk(self.list_width)
                self.kept[rows, self.step] = list_kept(ids, likeliest / kept_mass)
            tokens = torch.searchsorted(cumulative, self.quantiles[rows, self.step, None] * kept_mass)
            tokens.clamp_(max=logits.shape[-1] - 1)  # for NaN logits, which the log-probs then show
        self.ids[rows, self.step] = tokens[:, 0]
        self.logprobs[rows, self.step] = (logprobs.gather(-1, tokens) - kept_mass.log())[:, 0]
        self.step += 1

        ends = (self.stopped_at[rows] == 0) & (torch.isin(tokens[:, 0], self.stop_ids) | self._at_stop_string(rows))
        self.stopped_at[rows] += self.step * ends
        return tokens[:, 0]

    def completions(self) -> list[Completion]:
        lists = self.kept.cpu() if self.list_width else [None] * len(self.ids)
        rows = zip(self.ids.tolist(), self.logprobs.tolist(), lists, self.stopped_at.tolist(), strict=True)
        whole = ((Completion(tuple(ids), tuple(logprobs), "length", kept), end) for ids, logprobs, kept, end in rows)
        return [completion.cut(end, "stop") if end else completion for completion, end in whole]

    def _at_stop_string(self, rows: Tensor) -> Tensor | bool:
        if not (stops := self.sampling.stop_strings):
            return False
        # A token holds a byte or more; one more token keeps the space before the first.
        reach = max(len(stop.encode()) for stop in stops) + 1
        tails = map(self.decode, self.ids[rows, max(self.step - reach, 0) : self.step].tolist())
        return torch.tensor([any(stop in tail for stop in stops) for tail in tails], device=rows.device)
