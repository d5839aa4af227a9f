"""A run and its machine, reduced to the numbers that memory depends on."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import psutil
import torch
from lightning.pytorch import Trainer

from lit_rlhf.callbacks import Rollback
from lit_rlhf.callbacks.base import for_task
from lit_rlhf.data.datamodules import SupervisedDataModule
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.engines import Engine, VLLMEngine
from lit_rlhf.engines.vllm_options import vllm_is_installed
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.modules.rl import RLHFModule
from lit_rlhf.modules.supervised import SupervisedModule
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.strategies import dims_of
from lit_rlhf.rewards import BySourceReward, ClassifierReward, EnsembleReward, Reward
from lit_rlhf.rewards.mix import Unscored
from lit_rlhf.room import free_memory
from lit_rlhf.tasks import task_of

GIB = 2**30
Module = RLHFModule | SupervisedModule
Data = RolloutDataModule | SupervisedDataModule
_UNREAD_PROMPT_TOKENS, _UNREAD_ROW_TOKENS = 512, 2048


@dataclass(frozen=True)
class Machine:
    """One node. Sizes are in bytes."""

    gpu: float | None  # of each; None where the ranks train on the CPU
    host: float | None = None  # that a run can have; None if unknown
    is_here: bool = False  # or else it is only planned for

    @classmethod
    def here(cls, device: torch.device) -> Self:
        gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        return cls(gpu, free_memory() + psutil.Process().memory_info().rss, is_here=True)

    @property
    def hard_limit(self) -> float:
        """What a device cannot pass, whatever else is closed. Outside Linux, swap grows as it is needed."""
        host = psutil.virtual_memory().total + psutil.swap_memory().total if sys.platform == "linux" else float("inf")
        return self.gpu or host


@dataclass(frozen=True)
class Setup:
    machine: Machine
    ranks_per_node: int
    nodes: int
    dims: ParallelDims
    engine: Engine | None  # None where nothing is sampled
    policy: ModelSize
    critic: ModelSize | None
    reward_models: tuple[tuple[ModelSize, int], ...]  # with the responses in one pass
    has_reference: bool
    lora_rank: int
    gradient_checkpointing: bool
    micro_batch_tokens: int | None  # None where the run chooses
    logit_chunk_tokens: int | None
    responses: int  # of an iteration, over all ranks
    samples_per_prompt: int
    updates: int  # in one pass over them
    prompt_tokens: int
    response_tokens: int
    snapshot_copies: int  # of the trained weights, in Rollback's snapshots
    teacher: ModelSize | None = None
    stage: int = 0  # of the pipeline, whose ranks are meant

    @classmethod
    def of(cls, module: Module, data: Data, trainer: Trainer, machine: Machine | None = None) -> Self:
        """Before `data.prepare`, prompts are taken to be as long as `max_prompt_tokens`."""
        machine = machine or Machine.here(trainer.strategy.root_device)
        targets = module.lora.targets if module.lora else ()
        callbacks = for_task(getattr(trainer, "callbacks", []), task_of(module))
        stores = [each.snapshots.store for each in callbacks if isinstance(each, Rollback) and not each.warn_only]
        if isinstance(data, RolloutDataModule):
            assert isinstance(module, RLHFModule)
            work = _of_rollouts(module, data, machine)
        else:
            work = _of_rows(data)
        return cls(
            machine=machine,
            ranks_per_node=trainer.num_devices,
            nodes=trainer.num_nodes,
            dims=dims_of(trainer),
            policy=ModelSize.of(module.policy_source, targets, with_head=module.trained_role == "actor"),
            critic=ModelSize.of(module.critic_source, targets, with_head=False) if module.critic_source else None,
            teacher=ModelSize.of(module.teacher_source) if module.teacher_source else None,
            has_reference=module.use_reference,
            lora_rank=module.lora.rank if module.lora else 0,
            gradient_checkpointing=module.gradient_checkpointing,
            micro_batch_tokens=module.micro_batch_tokens,
            logit_chunk_tokens=module.logit_chunk_tokens,
            snapshot_copies=sum(2 * (3 if s.with_optimizer else 1) for s in stores if s.storage != "disk"),
            **work,
        )

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def stages(self) -> list[Self]:
        return [replace(self, stage=stage) for stage in range(self.dims.pipeline_size)]

    def part_of(self, model: ModelSize) -> ModelSize:
        return model.on_stage(self.stage, self.dims.pipeline_size)

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.response_tokens


def _of_rollouts(module: RLHFModule, data: RolloutDataModule, machine: Machine) -> dict[str, Any]:
    samples = module.plan_rollouts(data.prompts_per_iteration, data.samples_per_prompt).samples_per_prompt
    responses = data.prompts_per_iteration * samples
    longest_prompt = getattr(data, "longest_prompt", data.max_prompt_tokens)
    takes_vllm = data._chooses_engine and machine.gpu and (vllm_is_installed() or not machine.is_here)
    scorers = [scorer for reward in rewards_of(data) for scorer in classifiers_in(reward)]
    return {
        "engine": VLLMEngine() if takes_vllm else data.engine,
        "reward_models": tuple((ModelSize.of(scorer.source), scorer.batch_responses) for scorer in scorers),
        "responses": responses,
        "samples_per_prompt": samples,
        "updates": module.batching.updates_per_epoch(responses),
        "prompt_tokens": longest_prompt or _UNREAD_PROMPT_TOKENS,
        "response_tokens": data.sampling.max_new_tokens,
    }


def _of_rows(data: SupervisedDataModule) -> dict[str, Any]:
    """Each sequence is taken to be all response."""
    sides = 2 if data.layouts.of_pairs else 1
    return {
        "engine": None,
        "reward_models": (),
        "responses": data.batch_size * sides,
        "samples_per_prompt": sides,
        "updates": 1,
        "prompt_tokens": 0,
        "response_tokens": getattr(data, "longest", data.max_tokens or _UNREAD_ROW_TOKENS),
    }


def rewards_of(data: RolloutDataModule) -> list[Reward]:
    return [
        each for each in dict.fromkeys([*data.mix.rewards, *data.val_mix.rewards]) if not isinstance(each, Unscored)
    ]


def classifiers_in(reward: Reward) -> list[ClassifierReward]:
    if isinstance(reward, EnsembleReward):
        return [scorer for member in reward.members for scorer in classifiers_in(member)]
    if not isinstance(reward, BySourceReward):
        return [reward] if isinstance(reward, ClassifierReward) else []
    inner = dict.fromkeys(filter(None, (*reward.sources.values(), reward.default)))
    return [scorer for each in inner for scorer in classifiers_in(each)]
