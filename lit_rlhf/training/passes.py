"""Forward and backward passes over micro-batches. Every rank calls each, and gets the whole result."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lit_rlhf.algorithms.kl import KLPenalty, probability_ratio
from lit_rlhf.algorithms.losses import value_loss
from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.models.actor import Actor, Policy
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.head import TokenStats
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.network import Network
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.grid import Grid
from lit_rlhf.parallel.transfer import indices
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.batching import Batching, MicroBatch
from lit_rlhf.training.experience import Experience


@dataclass(frozen=True)
class Passes:
    """Runs models over one rollout."""

    rollout: Rollout
    batching: Batching
    grid: Grid
    backward: Callable[[Tensor], None]
    importance_cap: float | None

    @torch.no_grad()
    def stats(
        self, actor: Policy, rows: Tensor | None = None, exact_to: Policy | None = None, as_sampler: bool = False
    ) -> TokenStats:
        """Of `rows`, by default all. [rows, T]"""
        rows = torch.arange(len(self.rollout)) if rows is None else rows
        stats = self._zeros(rows, len(TokenStats._fields))
        for micro in self.batching.micro(self.rollout, rows, actor.packing, self.grid):
            stats[:, micro.at] = torch.stack(self._score(actor, micro.sequences, exact_to, as_sampler))
        return TokenStats(*self._sum_over_teams(stats))

    @torch.no_grad()
    def values(self, critic: Critic) -> Tensor:
        """[B, T]"""
        rows = torch.arange(len(self.rollout))
        values = self._zeros(rows, 1)[0]
        for micro in self.batching.micro(self.rollout, rows, critic.packing, self.grid):
            values[micro.at] = critic(micro.sequences)
        return self._sum_over_teams(values)

    def actor_gradient(
        self,
        actor: Actor,
        experience: Experience,
        rows: Tensor,
        objective: Objective,
        penalty: KLPenalty,
        kl_coef: float,
        reference: Policy | None,
    ) -> tuple[TokenStats, dict[str, float]]:
        """Accumulate a mini-batch's gradient. Returns its tokens' stats, [rows, T], and the loss's metrics."""
        share = objective.share(experience.mask[rows], self.rollout.max_new_tokens)
        penalised = penalty.in_loss and kl_coef > 0
        exact_to = reference if penalised and penalty.is_exact else None
        seen, totals = self._zeros(rows, len(TokenStats._fields)), _Totals()
        for micro in self._accumulating(actor, rows):
            here = indices(rows[micro.at], self.grid.device)
            now = self._score(actor, micro.sequences, exact_to, as_sampler=experience.old is None)
            before = (
                [stat.detach() for stat in now] if experience.old is None else [stat[here] for stat in experience.old]
            )
            old = TokenStats(*before)
            ref = None if experience.ref_logprobs is None else experience.ref_logprobs[here]
            loss = objective(
                now.logprobs,
                old.logprobs,
                experience.advantages[here] * self._importance(old, here),
                experience.mask[here],
                entropy=now.entropy,
                ref_logprobs=ref,
                kl_penalty=kl_coef * penalty(now.logprobs, old.logprobs, ref, now.exact_kl) if penalised else None,
                share=share[micro.at],
            )
            self._backward(loss.value)
            seen[:, micro.at] = torch.stack(now).detach()
            totals.add(loss.metrics)
            del now, loss  # and their graph, whose nodes would cut up the memory that the next pass needs
        return TokenStats(*self._sum_over_teams(seen)), totals.over_teams(self.grid.team_size)

    def critic_gradient(
        self, critic: Critic, experience: Experience, rows: Tensor, objective: Objective, clip: float
    ) -> dict[str, float]:
        assert experience.values is not None and experience.returns is not None
        share, totals = objective.share(experience.mask[rows], self.rollout.max_new_tokens), _Totals()
        for micro in self._accumulating(critic, rows):
            here, values = indices(rows[micro.at], self.grid.device), critic(micro.sequences)
            loss = value_loss(values, experience.values[here], experience.returns[here], clip, share[micro.at])
            self._backward(loss.value)
            totals.add(loss.metrics)
            del values, loss
        return totals.over_teams(self.grid.team_size)

    def _accumulating(self, network: Network, rows: Tensor) -> Iterator[MicroBatch]:
        """Micro-batches whose gradients add up."""
        micro_batches = self.batching.micro(self.rollout, rows, network.packing, self.grid)
        if len(micro_batches) > 1 and not self.grid.is_sharded:
            # Made in a backward pass, they would lie scattered through the memory that the next pass needs.
            for parameter in network.parameters():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        for micro in micro_batches:
            if isinstance(network, FSDPModule):  # under hybrid sharding, only the sum crosses between the copies
                network.set_requires_all_reduce(micro is micro_batches[-1])
            yield micro

    def _score(self, actor: Policy, sequences: Sequences, exact_to: Policy | None, as_sampler: bool) -> TokenStats:
        temperature = self.rollout.temperature
        with torch.no_grad():
            reference = None if exact_to is None else exact_to(sequences, temperature, lend_logits=True)
        return actor(sequences, temperature, reference, self.rollout.truncation if as_sampler else None)

    def _importance(self, old: TokenStats, rows: Tensor) -> Tensor | float:
        """Truncated importance weights, for tokens that a stale or less precise sampler drew."""
        if self.importance_cap is None or not self.rollout.origin.is_off_policy:
            return 1.0
        return probability_ratio(old.sampler_logprobs, self.rollout.engine_logprobs[rows]).clamp(
            max=self.importance_cap
        )

    def _backward(self, loss: Tensor) -> None:
        # FSDP2 averages gradients over ranks, but each token's share of the loss is already global.
        self.backward(loss * (ranks.world_size() // self.grid.tensor_size))

    def _sum_over_teams(self, tensor: Tensor) -> Tensor:
        """A team's ranks hold the same numbers, so its first speaks for it."""
        return ranks.sum_over_ranks(tensor.zero_() if ranks.rank() % self.grid.team_size else tensor)

    def _zeros(self, rows: Tensor, count: int) -> Tensor:
        mask = self.rollout.loss_mask
        return torch.zeros(count, len(rows), mask.shape[1], device=mask.device)


class _Totals:
    """Sums over micro-batches. They stay on the device until the last, so that none waits for the host."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, metrics: dict[str, Tensor]) -> None:
        self.sums |= {name: value + self.sums.get(name, 0.0) for name, value in metrics.items()}

    def over_teams(self, team_size: int) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for sums in ranks.gather(lambda: {name: float(value) for name, value in self.sums.items()})[::team_size]:
            totals.update(sums)
        return dict(totals)
