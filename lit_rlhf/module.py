"""One iteration of PPO, GRPO or one of their relatives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rlhf.algorithms.advantages import ADVANTAGES
from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.algorithms.presets import USUAL_GROUP_SIZE, Algorithm
from lit_rlhf.errors import UsageError, require_between, require_positive, warn, warn_idle
from lit_rlhf.host import ModelSource, RolloutPlan
from lit_rlhf.lightning_internals import count_iteration
from lit_rlhf.models.critic import check_critic
from lit_rlhf.models.head import TokenStats
from lit_rlhf.models.lora import Lora
from lit_rlhf.parallel.gradients import clip_gradients, gradient_norm
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.plugins import choose_function
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.batching import Batching
from lit_rlhf.training.experience import Credit, Experience
from lit_rlhf.training.metrics import UPDATE_METRICS, Means, mean_kl, penalty_metrics, policy_metrics, rollout_metrics
from lit_rlhf.training.mismatch import MismatchAlarm
from lit_rlhf.training.networks import Networks, without_autocast
from lit_rlhf.training.optimizers import Schedule, adamw
from lit_rlhf.training.passes import Passes
from lit_rlhf.training.speed import speed_metrics
from lit_rlhf.training.validation import Validation, validation_metric_names

STEP_KL_PROBE_STRIDE = 8


class RLHFModule(Networks):
    """Trains a causal language model on scored rollouts. An option left at `None` follows the algorithm.

    Args:
        policy: A Hugging Face causal language model, by name or path.
        algorithm: ppo, grpo, dr_grpo, rloo, reinforce_pp, reinforce_pp_baseline, remax, gspo or cispo.
        actor_lr: The policy's learning rate.
        critic_lr: The critic's learning rate.
        kl_coef: The KL penalty's factor, per nat.
        kl_in: Where the KL is charged: `reward`, `loss`, or `both`, which the exact KL needs.
        kl_estimator: k1, k2, k3, k3+, k3_ratio, abs or exact. By default, one that is right for `kl_in`.
        kl_anchor: Penalise the KL to the frozen `reference`, or to the `previous` iteration's policy.
        use_reference: Whether to hold a frozen copy of the policy. Without it there is no kl/ref.
        update_epochs: Passes over each rollout.
        mini_batches: Updates in each pass, as a count.
        mini_batch_responses: Responses in each update, over all ranks. Overrides `mini_batches`.
        micro_batch_tokens: Tokens in one forward pass on one rank. It changes memory, not the gradient.
        logit_chunk_tokens: Tokens whose logits exist at one time.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Run the transformer blocks through torch.compile. The first iteration then takes minutes longer.
        lora_rank: Train only LoRA adapters of this rank. The reference is then the policy without them.
        lora_alpha: The adapters are scaled by lora_alpha / lora_rank. By default, twice the rank.
        lora_targets: The ends of the names of the layers to adapt. By default, all linear ones but head and routers.
        advantage: An estimator's name, or the import path of a function `(Episodes) -> Tensor`.
        gamma: The discount for each token.
        lam: GAE's λ.
        whiten_advantages: Scale advantages to zero mean and unit variance over the rollout's tokens.
        policy_loss: ppo, gspo, cispo, or the import path of a function `(Tokens, Clip) -> Tensor`.
        loss_aggregation: token-mean, seq-mean-token-sum, seq-mean-token-mean or seq-mean-token-sum-norm.
        clip_low: The probability ratio is trusted down to 1 − clip_low.
        clip_high: The probability ratio is trusted up to 1 + clip_high.
        critic: The model that the critic starts from, if not the policy. It must share the vocabulary.
        critic_warmup_iterations: Iterations at the start in which only the critic learns.
        value_clip: How far a value may move in one iteration, in units of reward.
        lr_schedule: constant, linear or cosine, over the run's iterations.
        lr_warmup_iterations: Iterations over which both learning rates rise from 0.
        final_lr_factor: The share of the learning rate that a decaying schedule ends at.
        adam_betas: AdamW's two decay rates.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Each network's gradient is clipped to this norm; null for no clipping.
        importance_cap: Tokens from a stale or half-precision sampler are reweighted, by at most this; null for not.
        max_engine_kl: The kl/engine at which the run ends. By default, what precision and overlap explain.
        trust_remote_code: Whether to run code from the models' repositories.
    """

    def __init__(
        self,
        policy: str,
        algorithm: str = "ppo",
        *,
        actor_lr: float = 1e-6,
        critic_lr: float | None = None,
        kl_coef: float | None = None,
        kl_in: str | None = None,
        kl_estimator: str | None = None,
        kl_anchor: str = "reference",
        use_reference: bool = True,
        update_epochs: int = 1,
        mini_batches: int | None = None,
        mini_batch_responses: int | None = None,
        micro_batch_tokens: int = 1024,
        logit_chunk_tokens: int = 128,
        gradient_checkpointing: bool = False,
        compile: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | str | None = None,
        advantage: str | Callable[..., Any] | None = None,
        gamma: float | None = None,
        lam: float | None = None,
        whiten_advantages: bool | None = None,
        policy_loss: str | Callable[..., Any] | None = None,
        loss_aggregation: str | None = None,
        clip_low: float | None = None,
        clip_high: float | None = None,
        critic: str | None = None,
        critic_warmup_iterations: int | None = None,
        value_clip: float | None = None,
        lr_schedule: str = "constant",
        lr_warmup_iterations: int = 0,
        final_lr_factor: float = 0.0,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        importance_cap: float | None = 2.0,
        max_engine_kl: float | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        require_between(0, actor_lr=actor_lr, weight_decay=weight_decay)
        require_between(0, 1 - 1e-9, adam_betas=min(adam_betas))
        require_between(0, 1 - 1e-9, adam_betas=max(adam_betas))
        require_positive(max_grad_norm=max_grad_norm, logit_chunk_tokens=logit_chunk_tokens)
        require_positive(importance_cap=importance_cap, max_engine_kl=max_engine_kl)
        chosen = Algorithm.choose(
            algorithm,
            advantage=advantage,
            policy_loss=policy_loss,
            loss_aggregation=loss_aggregation,
            clip_low=clip_low,
            clip_high=clip_high,
            kl_in=kl_in,
            kl_coef=kl_coef,
            mini_batches=mini_batches,
            gamma=gamma,
            lam=lam,
            whiten_advantages=whiten_advantages,
            critic=critic,
            critic_lr=critic_lr,
            critic_warmup_iterations=critic_warmup_iterations,
            value_clip=value_clip,
        )
        critic_source = ModelSource(str(critic or policy), trust_remote_code) if chosen.has_critic else None
        source = ModelSource(str(policy), trust_remote_code)
        lora = Lora.choose(lora_rank, lora_alpha, lora_targets)
        super().__init__(
            source, critic_source, use_reference, lora, gradient_checkpointing, logit_chunk_tokens, compile
        )
        self.automatic_optimization = False

        can_penalise = use_reference or kl_anchor == "previous"
        if kl_coef and not can_penalise:
            raise UsageError(f"kl_coef is {kl_coef}, but use_reference is false. Set kl_coef to 0.")
        self.algorithm = chosen if can_penalise else replace(chosen, kl_coef=0.0)
        # Callbacks steer these two. A coefficient of None tells them that there is no KL to penalise.
        self.kl_coef = chosen.kl_coef if can_penalise else None
        self.objective = Objective(chosen.policy_loss, chosen.clip_low, chosen.clip_high, chosen.loss_aggregation)

        self.penalty = KLPenalty.choose(kl_estimator, chosen.kl_in, kl_anchor)
        if can_penalise and (caveat := self.penalty.caveat(chosen.rescales_advantages)):
            warn(caveat)
        if not can_penalise:
            warn_idle("while use_reference is false", kl_in=kl_in, kl_estimator=kl_estimator)
        estimator = choose_function("advantage", chosen.advantage, ADVANTAGES)
        self.credit = Credit(estimator, chosen.gamma, chosen.lam, chosen.whiten_advantages)
        if mini_batch_responses is not None:
            warn_idle("beside mini_batch_responses", mini_batches=mini_batches)
        self.batching = Batching(update_epochs, chosen.mini_batches, mini_batch_responses, micro_batch_tokens)
        self.schedule = Schedule(lr_schedule, lr_warmup_iterations, final_lr_factor)
        self.peak_lrs = {"actor": actor_lr} | ({"critic": chosen.critic_lr} if chosen.has_critic else {})
        self.importance_cap, self.mismatch = importance_cap, MismatchAlarm(max_engine_kl)
        self.adam_betas, self.weight_decay, self.max_grad_norm = adam_betas, weight_decay, max_grad_norm
        self._given_clips = {"clip_low": clip_low, "clip_high": clip_high, "value_clip": value_clip}

    @without_autocast
    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        passes = Passes(rollout, self.batching, self.grid, self.manual_backward, self.importance_cap)
        mini_batches = self.batching.mini(rollout)
        watch, updates = Stopwatch(self.device), Means()

        with watch("evaluating"):
            old = self._old_stats(passes, len(mini_batches))
            ref_logprobs = None if self.reference is None else passes.stats(self.reference).logprobs
            values = None if self.critic is None else passes.values(self.critic)
            experience = self.credit.experience(rollout, old, ref_logprobs, values, self._kl_charge(old, ref_logprobs))
            self._log_rollout(experience)

        with watch("updating"):
            self.objective.resume()
            for rows in mini_batches:
                if self._trains_actor and self._may_update(experience, rows):
                    experience = self._update_actor(passes, experience, rows, updates)
                if self.critic is not None and self._may_update(experience, rows):
                    self._update_critic(passes, experience, rows, updates)
            self._ensure_step_kl(passes, experience, updates)

        self._log_iteration(experience, updates.compute(), watch.seconds)
        count_iteration(self.trainer)

    @property
    def _trains_actor(self) -> bool:
        return self.critic is None or self.global_step >= self.algorithm.critic_warmup_iterations

    @property
    def _charges_reward(self) -> bool:
        return self.penalty.in_reward and bool(self.kl_coef)

    def _old_stats(self, passes: Passes, updates: int) -> TokenStats | None:
        """Those of the policy that sampled. None where a lone update will compute the same numbers in time."""
        is_lone = updates == 1 and self._trains_actor and self.credit.scored(passes.rollout).any()
        if is_lone and not self._charges_reward:
            return None
        exact_to = self.reference if self._charges_reward and self.penalty.is_exact else None
        return passes.stats(self.actor, exact_to=exact_to, as_sampler=True)

    def _kl_charge(self, old: TokenStats | None, ref_logprobs: Tensor | None) -> Tensor | None:
        """What the penalty takes off each token's reward. [B, T]"""
        if not self._charges_reward:
            return None
        assert old is not None and self.kl_coef is not None
        return self.kl_coef * self.penalty(old.logprobs, old.logprobs, ref_logprobs, old.exact_kl)

    def _may_update(self, experience: Experience, rows: Tensor) -> bool:
        return not self.objective.halted and bool(experience.mask[rows].any())

    def _update_actor(self, passes: Passes, experience: Experience, rows: Tensor, updates: Means) -> Experience:
        seen, losses = passes.actor_gradient(
            self.actor, experience, rows, self.objective, self.penalty, self.kl_coef or 0.0, self.reference
        )
        if experience.old is None:
            experience = replace(experience, old=TokenStats(*(stat[rows.argsort()] for stat in seen)))
            self._log_sampling_policy(experience)
        elif "actor/pg_loss" in updates:  # before the first update it is 0 by construction
            step_kl = mean_kl(experience.old.logprobs[rows], seen.logprobs, experience.rollout.loss_mask[rows])
            updates.add({"kl/step": step_kl})
            self.log("kl/step", step_kl)
        self._step("actor", losses, updates)
        return experience

    def _update_critic(self, passes: Passes, experience: Experience, rows: Tensor, updates: Means) -> None:
        assert self.critic is not None
        losses = passes.critic_gradient(self.critic, experience, rows, self.objective, self.algorithm.value_clip)
        self._step("critic", losses, updates)

    def _step(self, network: str, losses: dict[str, float], updates: Means) -> None:
        optimizer = self.trainer.optimizers[list(self.peak_lrs).index(network)]
        factor = self.schedule.factor(self.global_step, self.trainer.estimated_stepping_batches)
        for group in optimizer.param_groups:
            group["lr"] = self.peak_lrs[network] * factor
        measured = losses | {"grad_norm": float(gradient_norm(optimizer))}
        metrics = {f"{network}/{name}": value for name, value in measured.items()}
        self.log_dict(metrics)

        def note_rate() -> None:  # inside the step, where a callback's cut shows
            metrics[f"{network}/lr"] = optimizer.param_groups[0]["lr"]

        # Through the strategy, the callbacks' hooks run but Lightning does not count a step.
        self.trainer.strategy.optimizer_step(optimizer, note_rate)
        optimizer.zero_grad()
        updates.add(metrics)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Lightning calls this after the callbacks' hooks, so they see the gradient unclipped."""
        if self.max_grad_norm is not None:
            clip_gradients(optimizer, self.max_grad_norm, gradient_norm(optimizer))

    def _ensure_step_kl(self, passes: Passes, experience: Experience, updates: Means) -> None:
        """Measure on a subsample what no later mini-batch was there to show."""
        if "kl/step" not in updates:
            assert experience.old is not None
            rows = torch.arange(0, len(passes.rollout), STEP_KL_PROBE_STRIDE)
            old, new = experience.old.logprobs[rows], passes.stats(self.actor, rows).logprobs
            updates.add({"kl/step": mean_kl(old, new, passes.rollout.loss_mask[rows])})

    def _log_rollout(self, experience: Experience) -> None:
        """Before any update, so that a callback can veto the first."""
        self.log_dict(rollout_metrics(experience.rollout))
        if experience.old is not None:
            self._log_sampling_policy(experience)

    def _log_sampling_policy(self, experience: Experience) -> None:
        metrics = policy_metrics(experience)
        self.log_dict(metrics)
        self.mismatch.check(metrics["kl/engine"], experience.rollout, self.grid.dtype)

    def _log_iteration(self, experience: Experience, means: dict[str, float], seconds: dict[str, float]) -> None:
        flops = sum(network.take_flops() for network in self._networks)
        self.log_dict(means | penalty_metrics(experience, means, self.penalty, self.kl_coef or 0.0))
        self.log_dict(speed_metrics(experience.rollout, seconds, flops, self.grid) | {"step": self.global_step + 1.0})
        self.mismatch.step_kls.append(means["kl/step"])

    def validation_step(self, rollout: Rollout, batch_idx: int) -> None:
        self._validation.add(rollout)

    def on_validation_epoch_start(self) -> None:
        self._validation = Validation()

    def on_validation_epoch_end(self) -> None:
        metrics = self._validation.metrics() | {"step": float(self.global_step)}
        self.log_dict(metrics, sync_dist=True)

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            adamw(self.get_submodule(network), lr, self.adam_betas, self.weight_decay)
            for network, lr in self.peak_lrs.items()
        ]

    @property
    def late_metrics(self) -> list[str]:
        """Those that the first iteration may lack. Callbacks take any other that it lacks for a mistake."""
        updates = [f"{network}/{name}" for network in self.peak_lrs for name in UPDATE_METRICS[network]]
        updates += [f"actor/{term}_loss" for term in self.objective.terms]
        data = getattr(self.trainer, "datamodule", None)
        return [*updates, *(validation_metric_names(data) if self.trainer.enable_validation else ())]

    def plan_rollouts(self, prompts: int, samples_per_prompt: int | None) -> RolloutPlan:
        compares = self.algorithm.compares_responses
        samples = samples_per_prompt or (USUAL_GROUP_SIZE if compares else 1)
        if compares and samples == 1:
            raise UsageError(
                f"The advantage {self.algorithm.advantage} compares a prompt's responses with each other, "
                f"so samples_per_prompt must be 2 or more, such as {USUAL_GROUP_SIZE}."
            )
        updates = self.batching.updates_per_epoch(prompts * samples) * self.batching.update_epochs
        if self.batching.mini_batch_responses is None and self.batching.mini_batches > prompts * samples:
            warn(f"mini_batches is cut to {prompts * samples}, the responses of an iteration.")
        if updates == 1:  # then the policy and the critic that are updated are those of the rollout
            anchor = "previous" if self.penalty.anchor == "previous" else None
            warn_idle("with one update an iteration", kl_anchor=anchor, **self._given_clips)
        if self.critic_source is not None and self.critic_source != self.policy_source:
            check_critic(self.critic_source, self.policy_source)
        return RolloutPlan(samples, greedy_baseline=self.algorithm.advantage == "remax")
