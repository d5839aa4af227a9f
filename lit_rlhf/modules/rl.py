"""One iteration of PPO, GRPO or one of their relatives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lit_rlhf.algorithms.advantages import ADVANTAGES
from lit_rlhf.algorithms.corrections import Correction
from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.algorithms.losses import value_loss
from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.algorithms.presets import ALGORITHM_OPTIONS, USUAL_GROUP_SIZE, Algorithm
from lit_rlhf.errors import UsageError, require_positive, warn, warn_idle
from lit_rlhf.host import ModelSource, PolicyArgument, RolloutPlan
from lit_rlhf.models.actor import Policy
from lit_rlhf.models.head import TokenStats
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.vocabulary import check_teacher, require_same_vocabulary
from lit_rlhf.modules.networks import NetworkOptions
from lit_rlhf.modules.on_policy import OnPolicyModule
from lit_rlhf.plugins import choose_function
from lit_rlhf.rollout import Rollout
from lit_rlhf.training import metric_names
from lit_rlhf.training.advantages import AdvantageEstimation
from lit_rlhf.training.batching import Batching
from lit_rlhf.training.experience import Experience
from lit_rlhf.training.expert_load import EXPERT_METRICS
from lit_rlhf.training.metrics import Means, penalty_metrics, policy_metrics, rollout_metrics, step_kl
from lit_rlhf.training.mismatch import MismatchAlarm
from lit_rlhf.training.optimizers import Optimization, Schedule
from lit_rlhf.training.routes import Routes
from lit_rlhf.training.routing_replay import RoutingReplay
from lit_rlhf.training.runner import Result
from lit_rlhf.training.validation import validation_metric_names

STEP_KL_PROBE_STRIDE = 8
_MOSTLY_DROPPED = (
    "The correction for the sampler drops most tokens (actor/dropped_fraction), so little is learnt. "
    "Lower data.max_staleness or the learning rate, or widen the correction's bounds."
)


class RLHFModule(OnPolicyModule):
    """Trains a causal language model on scored rollouts. An option left at `None` follows the algorithm.

    Args:
        policy: A Hugging Face causal language model, by name or path. From Python, also one that is loaded.
        algorithm: ppo, grpo, dr_grpo, dapo, gdpo, opo, rloo, reinforce_pp, reinforce_pp_baseline, remax, gspo, gmpo,
            sapo, cispo, dppo or dppo_kl.
        actor_lr: The policy's learning rate.
        critic_lr: The critic's learning rate. By default 1e-5.
        kl_coef: The KL penalty's coefficient, which TRL calls beta.
        kl_in: Whether the KL penalty is in the `reward` or the `loss`. `both` is for the estimator `exact`.
        kl_estimator: k1, k2, k3, k3+, k3_ratio, abs or exact. By default, one that is right for `kl_in`.
        kl_anchor: Penalise the KL to the frozen `reference`, or to the `previous` iteration's policy.
        use_reference: Whether to hold a frozen copy of the policy. Without it there is no kl/ref.
        update_epochs: PPO epochs: passes over each rollout.
        mini_batches: The number of mini-batches, and so of updates, in each pass.
        mini_batch_responses: Responses in each update, over all ranks. Overrides `mini_batches`.
        micro_batch_tokens: Tokens in one forward pass on one rank. By default, as many as fit. It changes memory, not
            the gradient.
        logit_chunk_tokens: Tokens whose logits are computed at one time. By default, as many as fit.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Run the transformer blocks through torch.compile. The first iteration then takes minutes longer.
        lora_rank: Train only LoRA adapters of this rank. The reference is then the policy without them.
        lora_alpha: The adapters are scaled by lora_alpha / lora_rank. By default, twice the rank.
        lora_targets: The ends of the names of the layers to adapt. By default, all linear ones but head and routers.
        advantage: An estimator's name, or the import path of a function `(Episodes) -> Tensor`.
        gamma: The discount factor, per token.
        lam: GAE's λ.
        whiten_advantages: Scale advantages to zero mean and unit variance over the rollout's tokens.
        gdpo_weights: The rewards, or their extra keys, that GDPO standardises, and their weights. By default, all.
        policy_loss: ppo, gspo, gmpo, sapo, cispo, dppo_tv, dppo_kl, or the import path of a function
            `(Tokens, Clip) -> Tensor`.
        loss_aggregation: token-mean, seq-mean-token-sum, seq-mean-token-mean or seq-mean-token-sum-norm.
        clip_low: Lower bound of PPO's clip range: the ratio is clipped at 1 − clip_low.
        clip_high: Upper bound of PPO's clip range: the ratio is clipped at 1 + clip_high.
        sapo_taus: How fast SAPO's gradient fades as the ratio leaves 1, for positive and for negative advantages.
        critic: The model that the critic starts from, if not the policy. It must share the vocabulary.
        critic_lam: The λ of the critic's targets, such as 1 for long responses. By default `lam`.
        critic_warmup_iterations: Iterations at the start in which only the critic learns.
        value_clip: The clip range of the value loss, in units of reward. By default 0.2.
        lr_schedule: constant, linear or cosine, over the run's iterations.
        lr_warmup_iterations: Iterations over which both learning rates rise from 0.
        final_lr_factor: The fraction of the learning rate at which a decaying schedule ends.
        adam_betas: AdamW's two decay rates.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Each network's gradient is clipped to this norm; null for no clipping.
        importance_cap: The cap of truncated importance sampling (TIS), for a stale or half-precision sampler. Null
            turns TIS off.
        importance_level: Whether each `token` gets its own weight, or a `sequence` the product of its tokens'.
        importance_bounds: Masked importance sampling: in place of the cap, drop what has a weight outside these, such
            as [0.5, 5].
        geometric_bounds: Drop a response if the geometric mean of its tokens' weights lies outside these.
            In a stale batch by default [0.99, 1.01], and wider for a short response.
        max_response_kl: Drop a response whose KL from sampler to trainer is above this, in nats per token.
        off_policy_threshold: Off-policy sequence masking: drop a response of negative advantage whose log-prob has
            fallen by this many nats per token.
        max_engine_kl: The kl/engine at which the run ends. By default, what precision and staleness explain.
        routing_replay: For a mixture of experts, whose choice of experts the old log-probs and the updates use: the
            `sampler`'s (R3, from vLLM), those of the `trainer`'s first pass (R2), or `none`. `auto` takes the
            sampler's if the engine gives them unasked, and else the trainer's. The router learns in any case.
        teacher: A model with the policy's vocabulary, to distil on the policy's own samples. kl_coef is then 0.
        teacher_coef: The coefficient of a token's reward from the teacher, which is its log-prob there minus the
            policy's.
        tokenizer: That of a policy which is loaded already.
        trust_remote_code: Whether to run code from the models' repositories.
        train_vision_tower: In a run with images, also train the vision tower and its projector, or their adapters.
    """

    def __init__(
        self,
        policy: PolicyArgument,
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
        micro_batch_tokens: int | None = None,
        logit_chunk_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        compile: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | str | None = None,
        advantage: str | Callable[..., Any] | None = None,
        gamma: float | None = None,
        lam: float | None = None,
        whiten_advantages: bool | None = None,
        gdpo_weights: dict[str, float] | None = None,
        policy_loss: str | Callable[..., Any] | None = None,
        loss_aggregation: str | None = None,
        clip_low: float | None = None,
        clip_high: float | None = None,
        sapo_taus: tuple[float, float] | None = None,
        critic: str | None = None,
        critic_lam: float | None = None,
        critic_warmup_iterations: int | None = None,
        value_clip: float | None = None,
        lr_schedule: str = "constant",
        lr_warmup_iterations: int = 0,
        final_lr_factor: float = 0.0,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        importance_cap: float | None = 2.0,
        importance_level: str = "token",
        importance_bounds: tuple[float, float] | None = None,
        geometric_bounds: tuple[float, float] | None = None,
        max_response_kl: float | None = None,
        off_policy_threshold: float | None = None,
        max_engine_kl: float | None = None,
        routing_replay: str = "auto",
        teacher: str | None = None,
        teacher_coef: float = 1.0,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        train_vision_tower: bool = False,
    ) -> None:
        given = dict(locals())
        require_positive(max_engine_kl=max_engine_kl, teacher_coef=teacher_coef)
        overrides = {option: given[option] for option in ALGORITHM_OPTIONS}
        if teacher and kl_coef is None:
            overrides["kl_coef"] = 0.0
        chosen = Algorithm.choose(algorithm, **overrides)
        lrs = {"actor": actor_lr} | ({"critic": chosen.critic_lr} if chosen.has_critic else {})
        schedule = Schedule(lr_schedule, lr_warmup_iterations, final_lr_factor)
        lora = Lora.choose(lora_rank, lora_alpha, lora_targets)
        super().__init__(
            policy,
            tokenizer,
            NetworkOptions(use_reference, lora, gradient_checkpointing, compile, trust_remote_code, train_vision_tower),
            Optimization(lrs, schedule, adam_betas, weight_decay, max_grad_norm),
            micro_batch_tokens,
            logit_chunk_tokens,
        )
        self.keep_options(given)
        if chosen.has_critic:
            self.critic_source = ModelSource(str(critic), trust_remote_code) if critic else self.policy_source
        self.teacher_source = ModelSource(str(teacher), trust_remote_code) if teacher else None
        self.teacher_coef = teacher_coef

        can_penalise = use_reference or kl_anchor == "previous"
        if kl_coef and not can_penalise:
            raise UsageError(f"kl_coef is {kl_coef}, but use_reference is false. Set kl_coef to 0.")
        self.algorithm = chosen if can_penalise else replace(chosen, kl_coef=0.0)
        # Callbacks steer these three. A coefficient of None tells them that there is no KL to penalise.
        self.kl_coef = chosen.kl_coef if can_penalise else None
        self.objective = Objective(
            chosen.policy_loss, chosen.clip_low, chosen.clip_high, chosen.loss_aggregation, sapo_taus=chosen.sapo_taus
        )
        self.swap_in_anchor: Callable[[], AbstractContextManager[None]] | None = None  # earlier weights

        self.penalty = KLPenalty.choose(kl_estimator, chosen.kl_in, kl_anchor)
        if can_penalise and (caveat := self.penalty.caveat(chosen.rescales_advantages)):
            warn(caveat)
        if not can_penalise:
            warn_idle("while use_reference is false", kl_in=kl_in, kl_estimator=kl_estimator)
        estimator = choose_function("advantage", chosen.advantage, ADVANTAGES)
        self.estimate_advantages = AdvantageEstimation(
            estimator, chosen.gamma, chosen.lam, chosen.whiten_advantages, chosen.critic_lam, chosen.gdpo_weights
        )
        if mini_batch_responses is not None:
            warn_idle("beside mini_batch_responses", mini_batches=mini_batches)
        self.batching = Batching(update_epochs, chosen.mini_batches, mini_batch_responses)
        self.correction = self._given_correction = Correction(
            importance_cap, importance_level, importance_bounds, geometric_bounds, max_response_kl, off_policy_threshold
        )
        self.mismatch, self.routing_replay = MismatchAlarm(max_engine_kl), RoutingReplay(routing_replay)
        self._routes: Routes | None = None  # this iteration's
        self._given_clips = {"clip_low": clip_low, "clip_high": clip_high, "value_clip": value_clip}

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        mini_batches = self.batching.mini(rollout)
        trains_actor = self.critic is None or self.global_step >= self.algorithm.critic_warmup_iterations

        with self.one_iteration(rollout.seconds, rollout.sampled_tokens) as (watch, updates):
            with watch("evaluating"):
                experience = self._evaluate(rollout, is_single_update=trains_actor and len(mini_batches) == 1)

            with watch("updating"):
                for rows in (rows for rows in mini_batches if rollout.learning_tokens[rows].any()):
                    experience = experience.weighed(rollout, rows, self.objective.aggregation)
                    if trains_actor and not self.objective.halted:
                        experience = self._update_actor(rollout, rows, experience, updates)
                    if self.critic is not None and not self.objective.halted:
                        done = self.runner.forward_backward(
                            self.critic, rollout.batch, rows, experience, self._critic_loss
                        )
                        updates.add(self.apply_gradient("critic", done.metrics))
                if "kl/step" not in updates:  # no later mini-batch was there to show it
                    probed = range(0, len(rollout), STEP_KL_PROBE_STRIDE)
                    now = self._stats(self.actor, rollout, probed, self._routes)
                    updates.add({"kl/step": step_kl(experience, now.logprobs, rollout.batch, probed)})
                self.objective.resume()

            means, coef = updates.compute(), self.kl_coef or 0.0
            self.log_dict(penalty_metrics(experience, rollout.training_scores, means, self.penalty, coef))
            self.mismatch.step_kls.append(means["kl/step"])
            if means.get("actor/dropped_fraction", 0.0) > 0.5:
                warn(_MOSTLY_DROPPED)

    def tighten_correction(self, usual_gap: float, tolerated_gap: float) -> None:
        self.correction, self.mismatch.tolerated = self._given_correction.tightened(usual_gap), tolerated_gap

    def _evaluate(self, rollout: Rollout, is_single_update: bool) -> Experience:
        """All that is computed before the first update. It is logged now, so that a callback can veto that."""
        old = ref_logprobs = values = reward_kl_penalty = anchor_logprobs = None
        kl_in_reward = self.penalty.in_reward and bool(self.kl_coef)
        # A single update runs on the old weights, and so gives the old log-probs at no cost. For a KL in the reward,
        # an exact sampler's stand in until then.
        kl_needs_pass = kl_in_reward and (self.penalty.is_exact or not self._is_sampler_exact(rollout))
        is_needed_now = kl_needs_pass or self._teacher or self.objective.halted or not rollout.learning_tokens.any()
        self._routes = self.routing_replay.routes(self.actor, rollout, is_single_update)
        if is_needed_now or not is_single_update:
            old = self._stats(self.actor, rollout, routes=self._routes, with_kl=kl_in_reward, as_sampler=True)
        if self.reference is not None:
            ref_logprobs = self._stats(self.reference, rollout).logprobs
        if (critic := self.critic) is not None:
            (values,) = self.runner.forward(critic, rollout.batch, lambda sequences: [critic(sequences)])
        if self.swap_in_anchor is not None:
            with self.swap_in_anchor():
                anchor_logprobs = self._stats(self.actor, rollout).logprobs
        if self.kl_coef and kl_in_reward:
            logprobs, exact_kl = (rollout.own_logprobs, None) if old is None else (old.logprobs, old.exact_kl)
            reward_kl_penalty = self.kl_coef * self.penalty(logprobs, logprobs, ref_logprobs, exact_kl)

        mask, advantages, returns = self.estimate_advantages(rollout, values, reward_kl_penalty, self.dims.device)
        if old is not None and self._teacher is not None:
            advantages = advantages + self.teacher_coef * mask * self.teacher_rewards(rollout, old.logprobs)
        experience = Experience(
            mask, advantages, rollout.own_logprobs, ref_logprobs, anchor_logprobs, values, returns, reward_kl_penalty
        )
        self.log_dict(rollout_metrics(rollout) | ({"actor/held": 1.0} if self.objective.halted else {}))
        return experience if old is None else self._take_old_policy(rollout, experience, old)

    def _is_sampler_exact(self, rollout: Rollout) -> bool:
        """The update checks that. Before the policy has moved, the sampler's rounding would be all of the KL."""
        return not (self._expects_gap(rollout) or rollout.truncation) and self.global_step > 0

    def _expects_gap(self, rollout: Rollout) -> bool:
        is_allowed = self.mismatch.limit is not None or self.mismatch.tolerated > 0
        return is_allowed or rollout.origin.is_off_policy or self.dims.dtype != torch.float32

    def _correction_for(self, rollout: Rollout) -> Correction | None:
        if rollout.origin.is_stale:
            return self.correction.for_stale_batch(expected_gap=self.mismatch.limit or 0.0)
        return self.correction if self._expects_gap(rollout) or self.correction.drops else None

    def _update_actor(self, rollout: Rollout, rows: list[int], experience: Experience, updates: Means) -> Experience:
        loss = partial(self._actor_loss, rollout)
        outputs, losses = self.runner.forward_backward(self.actor, rollout.batch, rows, experience, loss, self._routes)
        now = TokenStats(*outputs)
        if experience.old_logprobs is None:
            experience = self._take_old_policy(rollout, experience, now)
        elif "actor/pg_loss" in updates:  # before the first update it is 0 by construction
            moved = step_kl(experience, now.logprobs, rollout.batch, rows)
            updates.add({"kl/step": moved})
            self.log("kl/step", moved)
        if self.objective.halted:  # a single update shows a mismatch only now
            self.actor.zero_grad()
        else:
            updates.add(self.apply_gradient("actor", losses))
        return experience

    def _actor_loss(self, rollout: Rollout, sequences: Sequences, known: Experience) -> Result:
        kl_coef = self.kl_coef if self.penalty.in_loss else None
        now = self._score(self.actor, rollout, sequences, with_kl=bool(kl_coef), as_sampler=True)
        known = known.with_old_policy(now) if known.old_logprobs is None else known
        assert known.old_logprobs is not None and known.sampler_logprobs is not None

        advantages, kl_penalty, dropped = known.advantages, None, {}
        if kl_coef:
            kl_penalty = kl_coef * self.penalty(now.logprobs, known.old_logprobs, known.ref_logprobs, now.exact_kl)
        if correction := self._correction_for(rollout):
            log_rho = known.sampler_logprobs - known.engine_logprobs  # the trainer's old log-probs, and the engine's
            weights = correction(log_rho, now.sampler_logprobs - known.sampler_logprobs, advantages, known.mask)
            advantages = advantages * weights
            if kl_penalty is not None and self.mismatch.tolerated:
                kl_penalty = kl_penalty * correction.importance_weights(log_rho, known.mask)
            if correction.drops:
                dropped = {"dropped_fraction": ((weights == 0) * known.share.of_tokens).sum()}
        loss = self.objective(
            now.logprobs,
            known.old_logprobs,
            advantages,
            known.mask,
            entropy=now.entropy,
            ref_logprobs=known.ref_logprobs,
            anchor_logprobs=known.anchor_logprobs,
            kl_penalty=kl_penalty,
            share=known.share,
            as_sampled=(now.sampler_logprobs, known.sampler_logprobs) if rollout.truncation else None,
        )
        return Result(now, loss.value, loss.metrics | dropped)

    def _critic_loss(self, sequences: Sequences, known: Experience) -> Result:
        assert self.critic is not None and known.values is not None and known.returns is not None
        values = self.critic(sequences)
        return Result((), *value_loss(values, known.values, known.returns, self.algorithm.value_clip, known.share))

    def _stats(
        self,
        policy: Policy,
        rollout: Rollout,
        rows: Sequence[int] | None = None,
        routes: Routes | None = None,
        **more: Any,
    ) -> TokenStats:
        """With no gradient, for each token of the batch."""
        read = partial(self._score, policy, rollout, **more)
        return TokenStats(*self.runner.forward(self.actor, rollout.batch, read, rows, routes))

    def _score(
        self, policy: Policy, rollout: Rollout, sequences: Sequences, with_kl: bool = False, as_sampler: bool = False
    ) -> TokenStats:
        reference = None
        if with_kl and self.penalty.is_exact and self.reference is not None:
            with torch.no_grad():
                reference = self.reference(sequences, rollout.temperature, lend_logits=True)
        return policy(sequences, rollout.temperature, reference, rollout.truncation if as_sampler else None)

    def _take_old_policy(self, rollout: Rollout, experience: Experience, old: TokenStats) -> Experience:
        """Log the policy that sampled, and learn nothing from an engine that disagrees with it."""
        experience = experience.with_old_policy(old)
        measured = policy_metrics(experience, rollout.batch.loss_mask)
        self.log_dict(measured | {"kl/engine_limit": self.mismatch.allowance(rollout, self.dims.dtype)[0]})
        if not self.mismatch.check(measured["kl/engine"], rollout, self.dims.dtype):
            self.objective.halt()
            self.trainer.should_stop |= self.mismatch.is_lasting
        if self.dims.dtype != torch.float32:
            self.log("kl/noise", self.mismatch.noise)
        return experience

    def on_train_end(self) -> None:
        self.mismatch.require_agreement()

    @property
    def training_metrics(self) -> list[str]:
        """All that an iteration may log, beside the rewards' and the callbacks' own."""
        return metric_names.of_iteration(self.algorithm.has_critic, self.use_reference, bool(self.teacher_source))

    @property
    def late_metrics(self) -> list[str]:
        """Those that the first iteration may lack. Callbacks take any other that it lacks for a mistake."""
        data = getattr(self.trainer, "datamodule", None)
        updates = metric_names.of_updates(self.algorithm.has_critic, self.objective.terms)
        updates += EXPERT_METRICS if self.algorithm.critic_warmup_iterations else ()
        return [*updates, *(validation_metric_names(data) if self.trainer.enable_validation else ())]

    def learn_from_teacher_alone(self) -> None:
        """A critic, or a group, would have nothing to say. What is left of the advantage is any KL penalty."""
        self.has_rewards, self.critic_source, self.peak_lrs = False, None, {"actor": self.peak_lrs["actor"]}
        self.algorithm = replace(self.algorithm, advantage="reinforce_pp", has_critic=False, compares_responses=False)
        self.algorithm = replace(self.algorithm, resample_flat_groups=0, overlong_buffer=0.0)
        self.estimate_advantages = replace(self.estimate_advantages, estimator=ADVANTAGES["reinforce_pp"], whiten=False)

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
            require_same_vocabulary("critic", self.critic_source, self.policy_source)
        if self.teacher_source is not None:
            check_teacher(self.teacher_source, self.policy_source)
        self.routing_replay = self.routing_replay.for_model(self.policy_source, updates)
        plan = self.algorithm.advantage == "remax", self.algorithm.resample_flat_groups, self.algorithm.overlong_buffer
        return RolloutPlan(samples, *plan, needs_experts=self.routing_replay.mode == "sampler")
