"""Settings that run, and are known to mislead. Those that an option can judge alone warn where it is taken.

`check` warns of:

- a learning rate of 1e-4 or more for full weights, or under 5e-6 for LoRA, and a warm-up as long as the run;
- a `gamma` that leaves a response's start under 5% of its score;
- plain text for a model with a chat template, groups sampled at a temperature under 0.5, and no validation files;
- a reward model with no KL penalty, and penalties as the only rewards;
- a stop or rollback at a kl/ref under 0.1, which healthy runs pass;
- `DualClip` or `StepBrake` with one update in an iteration, and verl's KL rule in a run too short for it;
- fp32 or `TorchEngine` on a GPU, and fewer responses in an update than ranks;
- a run folder that `fit` would refuse, and a launcher that started the wrong number of processes.
"""

from collections.abc import Iterator

import torch

from lit_rlhf.callbacks import AdaptiveKL, DualClip, EarlyStop, Rollback, StepBrake
from lit_rlhf.callbacks.hooks.coefficient import Controller
from lit_rlhf.checks.overview import configured_iterations
from lit_rlhf.checks.preflight import stability_callbacks
from lit_rlhf.checks.setup import Setup
from lit_rlhf.conditions import Above
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.engines import TorchEngine
from lit_rlhf.modules.rl import RLHFModule
from lit_rlhf.trainer import RLHFTrainer

HIGH_LR, LOW_LORA_LR = 1e-4, 5e-6
LOW_TEMPERATURE = 0.5
FAINT_CREDIT = 0.05  # of the score, at a response's first token
HEALTHY_KL = 0.1  # nats a token, which healthy runs pass
VERL_RULE_STEP = 0.2


def misleading_settings(
    module: RLHFModule, data: RolloutDataModule, trainer: RLHFTrainer, setup: Setup
) -> Iterator[str]:
    """After `data.prepare`."""
    iterations = configured_iterations(data, trainer)
    yield from _of_learning(module, data, iterations)
    yield from _of_data(data)
    yield from _of_callbacks(module, trainer, setup, iterations)
    if setup.machine.gpu and setup.dims.dtype == torch.float32:
        yield "The GPUs compute in fp32, which is several times slower. Set trainer.precision to bf16-mixed."
    if setup.machine.gpu and isinstance(setup.engine, TorchEngine):
        yield "TorchEngine samples far more slowly on a GPU than vLLM. Install it, and use VLLMEngine."
    if setup.responses // setup.updates < (count := setup.ranks // setup.dims.replica_size):
        yield f"An update has fewer responses than the {count} ranks that share them, so some idle. Lower mini_batches."


def _of_learning(module: RLHFModule, data: RolloutDataModule, iterations: float) -> Iterator[str]:
    rate, algorithm, tokens = module.peak_lrs["actor"], module.algorithm, data.sampling.max_new_tokens
    if rate >= HIGH_LR and not module.lora:
        yield f"actor_lr is {rate:g}, a rate for supervised training that usually wrecks a policy. Try 1e-6 to 3e-5."
    if rate < LOW_LORA_LR and module.lora:
        yield f"actor_lr is {rate:g}, but adapters need about ten times the rate of whole weights. Try 1e-5."
    if "gamma" in algorithm.options_in_force() and (credit := algorithm.gamma**tokens) < FAINT_CREDIT:
        yield (
            f"gamma {algorithm.gamma:g} discounts by the token, so the start of a {tokens}-token response "
            f"gets {credit:.1%} of its score. Set gamma to 1."
        )
    warmups = {"lr": module.schedule.warmup_iterations, "critic": algorithm.critic_warmup_iterations}
    for name, length in warmups.items():
        if length >= iterations:
            yield f"{name}_warmup_iterations is {length}, and the run has {iterations:g}. Shorten the warm-up."


def _of_data(data: RolloutDataModule) -> Iterator[str]:
    if not data.val_batches:
        yield "Without data.val_files, nothing shows whether the policy gains on prompts that it has not seen."
    if data.tokenizer.chat_template and isinstance(data.train_batches.prompts[0].content, str):
        yield "The model has a chat template, but the prompts go in as plain text. If it was tuned so, set data.chat."
    if data.plan.samples_per_prompt > 1 and data.sampling.temperature < LOW_TEMPERATURE:
        yield (
            f"At temperature {data.sampling.temperature:g} a prompt's responses differ little, "
            "and equal scores teach nothing. Raise it towards 1."
        )
    if all(reward.is_shaping for reward in data.mix.rewards):
        yield "Every reward is a penalty, so an empty response scores best. Add one that judges the answer."


def _of_callbacks(module: RLHFModule, trainer: RLHFTrainer, setup: Setup, iterations: float) -> Iterator[str]:
    callbacks = [each for each in stability_callbacks(trainer) if not each.warn_only]
    is_steered = any(isinstance(callback, Controller) for callback in callbacks)
    if setup.reward_models and not (module.kl_coef or is_steered):
        yield "With no KL penalty, a policy soon learns to fool a reward model. Set model.kl_coef, such as 0.05."
    for callback in callbacks:
        limits = [c.limit for c in callback.conditions if isinstance(c, Above) and c.metric == "kl/ref"]
        if isinstance(callback, EarlyStop | Rollback) and min(limits, default=HEALTHY_KL) < HEALTHY_KL:
            yield (
                f"{callback.name} acts on kl/ref > {min(limits):g}, which healthy runs pass as they learn. "
                "Watch kl/step, or fit a limit with `lit-rlhf calibrate`."
            )
        if isinstance(callback, DualClip | StepBrake) and setup.updates * module.batching.update_epochs == 1:
            yield f"{callback.name} does nothing with one update an iteration. It needs mini_batches above 1."
        if isinstance(callback, AdaptiveKL) and callback.verl:
            reach = VERL_RULE_STEP * setup.responses / callback.verl.horizon * iterations
            if reach < 1:
                yield (
                    f"In the whole run, verl's rule can move the KL coefficient by about {reach:.0%} at most. "
                    f"Lower {callback.name}'s horizon, or set its rule to damped."
                )
