"""The policy's loss, as an object that callbacks can change."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lit_rlhf.algorithms.losses import POLICY_LOSSES, SAPO_TAUS, Clip, Loss, PolicyLoss, TokenLoss, Tokens
from lit_rlhf.algorithms.masked import AGGREGATIONS, Share, masked, token_weights
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive
from lit_rlhf.plugins import choose_function

# A loss for each token, or None while the term is switched off.
Term = Callable[[Tokens], Tensor | None]


class Objective:
    """A policy-gradient loss. A module holds one as `self.objective`; callbacks add terms and bounds.

    Args:
        policy_loss: A built-in loss by name, or a function `(Tokens, Clip) -> [B, T]` or its import path.
        clip_low: Lower bound of PPO's clip range: the ratio is clipped at 1 − clip_low.
        clip_high: Upper bound of PPO's clip range: the ratio is clipped at 1 + clip_high.
        aggregation: How token losses become one number, by verl's names.
        sapo_taus: How fast SAPO's gradient fades as the ratio leaves 1, for positive and for negative advantages.
    """

    def __init__(
        self,
        policy_loss: str | PolicyLoss = "ppo",
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        aggregation: str = "token-mean",
        *,
        sapo_taus: tuple[float, float] = SAPO_TAUS,
    ) -> None:
        for tau in sapo_taus:
            require_positive(sapo_taus=tau)
        require_between(0, 1, clip_low=clip_low)
        require_between(0, clip_high=clip_high)
        require_choice("loss_aggregation", aggregation, AGGREGATIONS)
        self.policy_loss: PolicyLoss = choose_function("policy_loss", policy_loss, POLICY_LOSSES)
        self.clip = Clip(clip_low, clip_high, taus=sapo_taus)
        self.aggregation = aggregation
        self.terms: dict[str, Term] = {}
        self.halted = False

    def add_term(self, name: str, term: Term) -> None:
        """Add `term(tokens)` to the loss of each token. It is reported as `{name}_loss`."""
        self.terms[name] = term

    def halt(self) -> None:
        """Ask the host to drop the rest of this iteration's updates."""
        self.halted = True

    def resume(self) -> None:
        self.halted = False

    def share(self, mask: Tensor, max_length: int | None = None, dtype: torch.dtype = torch.float32) -> Share:
        """Weigh a mini-batch's tokens, before it is cut into micro-batches."""
        return Share(token_weights(mask, self.aggregation, dtype, max_length), token_weights(mask, "token-mean", dtype))

    def __call__(
        self,
        logprobs: Tensor,
        old_logprobs: Tensor,
        advantages: Tensor,
        mask: Tensor | None = None,
        *,
        entropy: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
        anchor_logprobs: Tensor | None = None,
        kl_penalty: Tensor | None = None,
        share: Share | None = None,
        as_sampled: tuple[Tensor, Tensor] | None = None,
    ) -> Loss:
        """The loss of a batch. Every argument is [B, T], or [B] for one action in each row.

        Args:
            logprobs: Of the sampled tokens under the policy being trained.
            old_logprobs: Of the same tokens under the policy that sampled them.
            advantages: For each token.
            mask: The tokens that count; by default all.
            entropy: With its gradient. Only an entropy term needs it.
            ref_logprobs: Of the same tokens under the reference. Only `Leash` needs them.
            anchor_logprobs: Likewise, under the earlier weights that `Leash` holds the policy to.
            kl_penalty: Coefficient × KL, where the KL is charged in the loss.
            share: For a micro-batch, its part of the whole mini-batch: `objective.share(mask)[rows]`.
            as_sampled: `logprobs` and `old_logprobs` renormalised over the tokens that top-k and top-p kept.
                The policy loss takes these, and the other terms the whole distribution's.
        """
        shape = (len(logprobs), 1) if logprobs.dim() == 1 else logprobs.shape
        real = (torch.ones_like(logprobs) if mask is None else mask).bool().reshape(shape)

        def clean(values: Tensor) -> Tensor:
            return masked(values.reshape(shape), real)

        optional = (None if values is None else clean(values) for values in (entropy, ref_logprobs, anchor_logprobs))
        tokens = Tokens(clean(logprobs), clean(old_logprobs), clean(advantages), real, *optional)
        share = share or self.share(real, dtype=torch.promote_types(logprobs.dtype, torch.float32))

        now, old = (tokens.logprobs, tokens.old_logprobs) if as_sampled is None else map(clean, as_sampled)
        policy = self._policy_loss(replace(tokens, logprobs=now, old_logprobs=old))
        terms = {"pg": policy.loss, "kl": kl_penalty}
        terms |= {name: self.terms[name](tokens) for name in sorted(self.terms)}  # so that the order changes no bit
        parts = {name: (clean(term) * share.of_loss).sum() for name, term in terms.items() if term is not None}

        metrics = {f"{name}_loss": part.detach() for name, part in parts.items()}
        metrics["clip_fraction"] = (policy.clipped * share.of_tokens).sum()
        return Loss(torch.stack(list(parts.values())).sum(), metrics)

    def _policy_loss(self, tokens: Tokens) -> TokenLoss:
        result = self.policy_loss(tokens, self.clip)
        if isinstance(result, Tensor):
            result = TokenLoss(result, torch.zeros_like(tokens.mask))
        if not isinstance(result, TokenLoss) or result.loss.shape != tokens.mask.shape:
            raise UsageError(
                "policy_loss must return one loss for each token, shaped like tokens.logprobs, not their mean."
            )
        return result
