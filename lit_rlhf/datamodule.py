"""Prompts in, scored rollouts out."""

import math
import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from transformers import PreTrainedConfig

from lit_rlhf.engines import Engine, Sampling, TorchEngine
from lit_rlhf.engines.default import engine_for_gpus
from lit_rlhf.engines.dispatch import StreamingEngine
from lit_rlhf.engines.sampler import Sampler
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive, warn
from lit_rlhf.events import Baseline
from lit_rlhf.host import TEACHER, PolicyHost, Student
from lit_rlhf.models.loading import context_length, load_causal_config, load_tokenizer, stop_token_ids
from lit_rlhf.models.processor import Processor
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import PromptBatch, TrainingBatches, ValidationBatches
from lit_rlhf.prompts.columns import Columns
from lit_rlhf.prompts.difficulty import Difficulty
from lit_rlhf.prompts.encoding import OVERLONG_CHOICES, PromptEncoder
from lit_rlhf.prompts.files import Files, as_sources, held_out_files
from lit_rlhf.prompts.loading import LoadedPrompts, load_prompts
from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.mix import Unscored
from lit_rlhf.rollout import Rollout
from lit_rlhf.sampling import settings
from lit_rlhf.sampling.collector import Collector
from lit_rlhf.sampling.dynamic_sampling import DynamicSampling
from lit_rlhf.sampling.experiments import Experiments
from lit_rlhf.sampling.multi_turn import load_rollout_function
from lit_rlhf.sampling.multi_turn_config import MultiTurnConfig
from lit_rlhf.sampling.rollout_worker import RolloutConfig, RolloutWorker
from lit_rlhf.sampling.scoring import Rewards, Scoring
from lit_rlhf.sampling.shaping import Shaping
from lit_rlhf.tools.environments import Factories
from lit_rlhf.tools.functions import Tools
from lit_rlhf.tools.toolbox import Toolbox
from lit_rlhf.truncation import TopKTopP

ITERATIONS_WITHOUT_FILES = 100  # in an epoch
_KEEPS_ENVIRONMENTS = (
    "A reward takes `environments` or **kwargs, so every episode keeps its environment until its batch is scored. "
    "For max_concurrent_episodes to limit the instances, score in the environment's get_reward."
)
_COLOCATED = (
    "VLLMEngine is colocated: it takes turns with the trainer on its GPUs, so it cannot run ahead. "
    "For data.max_staleness, use VLLMServerEngine with `vllm serve` on other GPUs."
)


class RolloutDataModule(LightningDataModule):
    """Samples responses from the current policy and scores them.

    Args:
        train_files: A JSONL, JSON, parquet, CSV, TSV or text file of prompts, a Hugging Face dataset as
            NAME[:CONFIG][:SPLIT], or a list of them. From Python, also a dataset object or a list of dicts.
        val_files: Held-out prompts, likewise.
        rewards: What scores a response; their weighted sum is the score. From Python, plain functions too.
        prompts_per_iteration: Prompts in one iteration, over all ranks together.
        samples_per_prompt: The group size: responses to each prompt. By default 8 if the algorithm compares them, else
            1.
        max_new_tokens: The longest response, in tokens, with any that tools add.
        temperature: Divides the logits, in the sampler and the trainer alike.
        top_p: Nucleus sampling: keep the likeliest tokens that make up this much probability.
        top_k: Sample only from this many of the likeliest tokens.
        keep_sampling_mask: Take the tokens that top_p and top_k kept from the engine. Else the trainer finds its own.
        stop_strings: Text that ends a response, and stays in it.
        engine: What samples the responses. By default `VLLMEngine` on a GPU with vLLM, else `TorchEngine`.
        rollout_function: An `async def f(episode)` that builds a response in turns, as with tools:
            `file.py:function` or `package.module.function`; from Python, also the function itself.
        prompt_column: The column of text or messages. By default `prompt`, `question`, `problem` or `messages`.
        ground_truth_column: By default verl's `reward_model.ground_truth`, `ground_truth` or `answer`.
        file_encoding: The encoding of the text files, such as cp1251. By default it is detected.
        chat: Send a text prompt through the chat template, as the user's message.
        system_prompt: A system message for prompts that have none. Implies `chat`.
        chat_template_args: Arguments of the chat template, such as `enable_thinking` or `tools`.
        max_prompt_tokens: The longest prompt, in tokens. By default, what the model has room for.
        overlong_prompts: `drop` longer prompts and count them, `cut_left`, `cut_right`, `cut_middle`, or `refuse`.
        shuffle: Take the training prompts in a new order each epoch.
        mask_truncated: Leave a response that hit `max_new_tokens` out of the loss and of its group's baseline.
        clip_scores: The lowest and the highest score to learn from, in units of reward.
        normalize_scores: Standardise scores by the run's mean and standard deviation. GRPO does so in each group
            anyway.
        resample_flat_groups: DAPO's dynamic sampling: the most extra rounds of sampling to replace groups whose scores
            are all equal. By default 9 under DAPO, else 0.
        resample_by: The reward whose equal scores make a group be replaced. By default, the total score.
        val_samples_per_prompt: Responses to each validation prompt: the k of mean@k and pass@k.
        val_temperature: In validation; 0 is greedy. By default 0 for one response a prompt, else `temperature`.
        val_top_p: `top_p` in validation.
        val_top_k: `top_k` in validation.
        val_max_new_tokens: The longest response in validation, in tokens. By default `max_new_tokens`.
        val_rewards: What scores a response in validation. By default `rewards`.
        val_pass_score: The score from which a response counts as passed, for pass@k.
        test_files: The prompts of `Trainer.test` and `Trainer.predict`. By default `val_files`.
        tools: Functions that the policy may call, as for TRL's `tools`: `file.py:NAME` of one or of a list of them,
            or a list of such names. From Python, also the functions themselves.
        environment: A class with `reset` and methods as tools, as for TRL's `environment_factory`: `file.py:CLASS`,
            or such names by the value of a row's column `environment`. From Python, also the class itself.
        max_turns: The most turns that the policy takes in an episode. By default, as many as `max_new_tokens` allows.
        tool_timeout: Seconds for one call of a tool, or of an environment's `reset` or `get_reward`; null for no limit.
        tool_threads: Whether blocking tools run side by side in threads, or one at a time in the trainer's, as in TRL.
            By default in threads, unless a tool is seen to use signals, redirect output or share a SQLite connection.
        tool_call_format: How the policy writes a call, such as `hermes`. By default, as its chat template does.
        max_concurrent_episodes: The most episodes that run at one time on a rank. By default, all.
        max_staleness: The iterations by which sampling may run ahead of training. 0 is synchronous.
        draw_by_difficulty: Take prompts that the policy last always or never solved a fifth as often as the others.
        image_column: The column of images, or false for none. By default `images` or `image`.
        processor_args: Arguments of a vision-language model's processor, such as `max_pixels` or `do_image_splitting`.
    """

    def __init__(
        self,
        train_files: Files = None,
        val_files: Files = None,
        rewards: Rewards = (),
        prompts_per_iteration: int = 32,
        samples_per_prompt: int | None = None,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        keep_sampling_mask: bool = True,
        stop_strings: Sequence[str] = (),
        engine: Engine | None = None,
        rollout_function: str | Callable[..., Any] | None = None,
        prompt_column: str | None = None,
        ground_truth_column: str | None = None,
        file_encoding: str | None = None,
        chat: bool = False,
        system_prompt: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        max_prompt_tokens: int | None = None,
        overlong_prompts: str = "drop",
        shuffle: bool = True,
        mask_truncated: bool = False,
        clip_scores: tuple[float, float] | None = None,
        normalize_scores: bool = False,
        resample_flat_groups: int | None = None,
        resample_by: str | None = None,
        val_samples_per_prompt: int = 1,
        val_temperature: float | None = None,
        val_top_p: float = 1.0,
        val_top_k: int | None = None,
        val_max_new_tokens: int | None = None,
        val_rewards: Rewards = (),
        val_pass_score: float = 1.0,
        test_files: Files = None,
        tools: Tools = None,
        environment: Factories = None,
        max_turns: int | None = None,
        tool_timeout: float | None = 300.0,
        tool_threads: bool | None = None,
        tool_call_format: str | None = None,
        max_concurrent_episodes: int | None = None,
        max_staleness: int = 0,
        draw_by_difficulty: bool = False,
        image_column: bool | str | None = None,
        processor_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_positive(prompts_per_iteration=prompts_per_iteration, samples_per_prompt=samples_per_prompt)
        require_positive(max_new_tokens=max_new_tokens, max_prompt_tokens=max_prompt_tokens)
        require_positive(temperature=temperature, top_p=top_p, top_k=top_k, val_top_p=val_top_p, val_top_k=val_top_k)
        require_positive(val_samples_per_prompt=val_samples_per_prompt, val_max_new_tokens=val_max_new_tokens)
        require_between(0, 1, top_p=top_p, val_top_p=val_top_p)
        require_between(0, val_temperature=val_temperature, resample_flat_groups=resample_flat_groups)
        require_between(0, max_staleness=max_staleness)
        require_choice("overlong_prompts", overlong_prompts, OVERLONG_CHOICES)

        self._before_batch: tuple[int, dict[str, Any], dict[str, float]] | None = None
        self.train_files, self.val_files, self.test_files = map(as_sources, (train_files, val_files, test_files))
        self.rollout_function = None if rollout_function is None else load_rollout_function(rollout_function)
        self.toolbox = Toolbox(tools, environment, tool_timeout, tool_threads)
        limits = (max_turns, tool_call_format, max_concurrent_episodes)
        self.multi_turn = MultiTurnConfig(self.rollout_function, self.toolbox, *limits)
        if self.toolbox.environments and not self.train_files:  # it sets its own tasks
            self.train_files = [[{"prompt": ""}] * prompts_per_iteration * ITERATIONS_WITHOUT_FILES]
        needs_prompt, self.processor_args = not self.toolbox.environments, processor_args
        self.columns = Columns(prompt_column, ground_truth_column, file_encoding, needs_prompt, image_column)
        self.chat, self.system_prompt = chat or bool(self.toolbox), system_prompt
        self.chat_template_args, self.draw_by_difficulty = chat_template_args or {}, draw_by_difficulty
        self.max_prompt_tokens, self.overlong_prompts, self.shuffle = max_prompt_tokens, overlong_prompts, shuffle
        self.prompts_per_iteration, self.samples_per_prompt = prompts_per_iteration, samples_per_prompt

        stops, self.keep_sampling_mask = settings.stop_strings(stop_strings), keep_sampling_mask
        self.sampling = Sampling(max_new_tokens, frozenset(), stops, temperature, TopKTopP(top_p, top_k))
        self.val_sampling = settings.for_validation(
            self.sampling, val_samples_per_prompt, val_temperature, TopKTopP(val_top_p, val_top_k), val_max_new_tokens
        )
        self.val_samples_per_prompt, self.val_pass_score = val_samples_per_prompt, val_pass_score
        self.engine, self._chooses_engine = engine or TorchEngine(), engine is None
        self.max_staleness = max_staleness or int(self.engine.overlap)  # a callback may lower it
        self._runs_ahead = self.max_staleness > 0
        if self._runs_ahead and self.engine.is_colocated:
            raise UsageError(_COLOCATED)

        self.scoring, self._val_temperature = Scoring(rewards, val_rewards), val_temperature
        self.mix, self.val_mix = self.scoring.mixes()
        self.shaping = Shaping(mask_truncated, clip_scores, normalize_scores)
        self.dynamic_sampling = DynamicSampling(self.shaping, resample_flat_groups or 0, resample_by)
        self._chooses_rounds = resample_flat_groups is None
        self._prepared_for: tuple[PolicyHost, str] | None = None
        self._worker: RolloutWorker | None = None

    def prepare(self, host: Any, stage: str = "fit") -> None:
        """Read and check all that needs no weights. `setup` does this, unless it was done before."""
        if self._prepared_for == (host, stage):
            return
        if not isinstance(host, PolicyHost):
            raise UsageError("RolloutDataModule needs an RLHFModule, or a module that is a lit_rlhf.host.PolicyHost.")
        fitting = stage == "fit"
        held_out = held_out_files(stage, self.train_files, self.val_files, self.test_files)
        self.host = host
        self._plan_for(host)

        config = load_causal_config(host.policy_source)
        vocabulary = config.get_text_config().vocab_size
        self.tokenizer = load_tokenizer(host.policy_source)
        self._adapt_sampling_to_model(vocabulary)
        samplings = [self.sampling] * fitting + [self.val_sampling] * bool(held_out)
        budget = settings.ContextBudget(self._context_length(config), max(each.max_new_tokens for each in samplings))
        limit = budget.for_prompt(self.max_prompt_tokens)

        prompts = self._load_prompts(self.train_files if fitting else [], held_out, limit, vocabulary)
        self._check_rewards(prompts)
        self._make_batches(prompts)
        if fitting:
            settings.check_training(self.train_batches, self.sampling, getattr(host, "use_reference", True))
        self._size_engine(budget, prompts.longest, limit)
        self._prepared_for = (host, stage)

    def _plan_for(self, host: PolicyHost) -> None:
        """Take on what the algorithm, the teacher and the environments ask for, where no option says otherwise."""
        self.toolbox.inspect()
        is_distilled = isinstance(host, Student) and host.teacher_source and not (self.scoring or self.toolbox.rewards)
        if isinstance(host, Student) and is_distilled:
            host.learn_from_teacher_alone()
        self.plan = plan = host.plan_rollouts(self.prompts_per_iteration, self.samples_per_prompt)
        extra = plan.resample_flat_groups if self._chooses_rounds else self.dynamic_sampling.extra
        self.dynamic_sampling = replace(
            self.dynamic_sampling, extra=extra, ignores_penalties=bool(plan.overlong_buffer)
        )
        if is_distilled and extra:
            raise UsageError("resample_flat_groups needs rewards. With a teacher alone, set it to 0.")

        if self.toolbox.environments:
            self.toolbox.is_read_by_rewards = self.scoring.offer_environments()
            if self.toolbox.is_read_by_rewards and self.multi_turn.most_episodes:
                warn(_KEEPS_ENVIRONMENTS)
        added = [Unscored(TEACHER)] if is_distilled else self.toolbox.rewards
        self.mix, self.val_mix = self.scoring.mixes(added, plan.overlong_buffer, self.sampling.max_new_tokens)
        self.dynamic_sampling.check(plan.samples_per_prompt, [reward.name for reward in self.mix.rewards])
        if is_distilled and self.val_mix is self.mix and self._val_temperature is None:  # only samples estimate a KL
            self.val_sampling = replace(self.val_sampling, temperature=self.sampling.temperature)

    def _adapt_sampling_to_model(self, vocabulary: int) -> None:
        stop_ids = stop_token_ids(self.host.policy_source, self.tokenizer)
        self.sampling, self.val_sampling = (replace(s, stop_ids=stop_ids) for s in (self.sampling, self.val_sampling))
        if self.keep_sampling_mask:
            self.sampling = replace(self.sampling, list_width=self.sampling.truncation.list_width(vocabulary))

    def _context_length(self, config: PreTrainedConfig) -> int | None:
        """The policy's, or the teacher's if that is shorter."""
        teacher = self.host.teacher_source if isinstance(self.host, Student) else None
        lengths = [context_length(config), context_length(load_causal_config(teacher)) if teacher else None]
        return min(filter(None, lengths), default=None)

    def _load_prompts(
        self, train: Sequence[Any], held_out: Sequence[Any], limit: int | None, vocabulary: int
    ) -> LoadedPrompts:
        """If any has an image, the module gets the processor, and image placeholders are never sampled."""
        options = (self.chat, self.system_prompt, limit, self.overlong_prompts, self.chat_template_args, vocabulary)
        processor = Processor(self.host.policy_source, self.processor_args)
        encoder = PromptEncoder(self.tokenizer, *options, self.toolbox.schemas, processor)
        self.multi_turn.check(encoder, self.sampling.stop_ids)
        prompts = load_prompts(train, held_out, self.columns, encoder)
        banned = processor.reserved_ids if processor.attach_to(self.host, self.columns.images) else ()
        self.sampling, self.val_sampling = (settings.banning(s, banned) for s in (self.sampling, self.val_sampling))
        return prompts

    def _check_rewards(self, prompts: LoadedPrompts) -> None:
        """Each mix on the prompts that it will score. One with none is never started."""
        self._checked_train_prompts = prompts.to_check[len(prompts.val) :]
        checked = {self.mix: prompts.to_check}
        if self.val_mix is not self.mix:
            checked = {self.mix: self._checked_train_prompts, self.val_mix: prompts.val}
        self._mixes = [mix for mix, its_prompts in checked.items() if its_prompts]
        for mix in self._mixes:
            mix.check(checked[mix])

    def _make_batches(self, prompts: LoadedPrompts) -> None:
        self.encoder, seed = prompts.encoder, int(os.environ.get("PL_GLOBAL_SEED", 0))
        train, val = (part.through(self.encoder.encode) for part in (prompts.train, prompts.val))
        self.train_batches = TrainingBatches(train, self.prompts_per_iteration, seed, self.shuffle, prompts.digest)
        self.train_batches.difficulty = Difficulty(len(train)) if self.draw_by_difficulty else None
        val_size = self.prompts_per_iteration * self.plan.samples_per_prompt // self.val_samples_per_prompt
        self.val_batches = ValidationBatches(val, max(val_size, 1))

    def _size_engine(self, budget: settings.ContextBudget, longest_in_files: int, limit: int | None) -> None:
        """It must take the files' prompts. An episode may set a longer one, for which it gets what room there is."""
        batches_turns = self.multi_turn.has_turns and not isinstance(self.engine, StreamingEngine)
        needed = budget.for_engine(longest_in_files, batches_turns)
        self.engine.check(self.host.policy_source, needed)
        self.longest_prompt = self.multi_turn.longest_prompt(longest_in_files, self.max_prompt_tokens, limit)
        wanted = budget.for_engine(self.longest_prompt, batches_turns)
        self.longest = max(needed, min(wanted, self.engine.most_tokens or wanted))

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.prepare(self.trainer.lightning_module, stage)
        self.device = self.trainer.strategy.root_device
        if self._chooses_engine and self.device.type == "cuda":
            self.engine, self._chooses_engine = engine_for_gpus(), False
            self.engine.check(self.host.policy_source, self.longest)
        self._configure_engine(self.engine, stage)
        if self.trainer.world_size % self.engine.ranks_per_replica:
            raise UsageError(f"The engine's tensor_parallel_size does not divide the {self.trainer.world_size} ranks.")
        if not self.val_batches:
            self.trainer.limit_val_batches = 0
        for mix in self._mixes:
            mix.reset()
        self.lab = Experiments(
            RolloutConfig(self.sampling, self.plan.samples_per_prompt, self.mix, self.plan.greedy_baseline),
            RolloutConfig(self.val_sampling, self.val_samples_per_prompt, self.val_mix),
            self.train_batches,
            self.val_batches,
            lambda: (self._started(), Stopwatch(self.device)),
            has_environment=self.multi_turn.has_turns,
            training_prompts=self._checked_train_prompts,
        )

    def _configure_engine(self, engine: Engine, stage: str) -> None:
        """Refuses one that cannot do what the run needs. `check` passes the one that another machine would get."""
        if self._runs_ahead and engine.is_colocated:
            raise UsageError(_COLOCATED)
        if self.plan.needs_experts and stage == "fit":
            engine.ask_for_experts()

    def train_dataloader(self) -> TrainingBatches:
        return self.train_batches

    def val_dataloader(self) -> ValidationBatches:
        return self.val_batches

    test_dataloader = predict_dataloader = val_dataloader

    @torch.inference_mode(False)  # the engine outlives a validation, and could not take new weights after
    @torch.no_grad()
    def on_before_batch_transfer(self, batch: PromptBatch, dataloader_idx: int) -> Rollout:
        """Sample here, at the last moment, so that the rollout comes from the newest weights."""
        worker, watch = self._started(), Stopwatch(self.device)
        step, planned, epochs = settings.progress(self.trainer, len(self.train_batches))
        for mix in self._mixes:
            mix.set_progress(step, planned, epochs)
        if batch.for_training:
            self._before_batch = step, self.train_batches.state_dict(), self.shaping.state_dict()
            left = planned - step - 1 if planned > step else math.inf
            # Without resample_flat_groups, this is one call of `worker.generate`.
            rollout = self.dynamic_sampling(batch, self.train_batches, worker, self.lab.training, watch, left)
            self.lab.note_training(rollout, step)
            return rollout
        config = self.lab.validation
        groups = worker.generate(batch, config, watch)
        rollout = worker.collate(groups, config, seconds=watch.seconds, pass_score=self.val_pass_score)
        self.lab.note_validation(rollout, step)
        return rollout

    def take_back_batch(self, step: int) -> None:
        """Before a save after an error, so that a batch which was never learnt from comes again."""
        if self._before_batch is not None and self._before_batch[0] == step:
            self.train_batches.load_state_dict(self._before_batch[1])
            self.shaping.load_state_dict(self._before_batch[2])

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        self.lab.archive.forget_after(step)
        if self._worker is not None:
            self._worker.collector.discard_ahead()

    def on_new_baseline(self, baseline: Baseline) -> None:
        self.lab.archive.restart(baseline)

    def teardown(self, stage: str) -> None:
        if self._worker is not None:
            worker, self._worker = self._worker, None
            worker.collector.close()
            self.toolbox.close()
            for mix in self._mixes:
                mix.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")  # Lightning skips that after an error

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"batches": self.train_batches, "shaping": self.shaping, "lab": self.lab}
        rewards = {name: state for name, reward in self._rewards.items() if (state := reward.state_dict())}
        return {name: part.state_dict() for name, part in parts.items()} | {"rewards": rewards}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            if self.trainer.max_epochs not in (None, -1):
                self.train_batches.require_same_epochs(state_dict["batches"])
            self.train_batches.load_state_dict(state_dict["batches"])
            if "lab" in state_dict:
                self.lab.load_state_dict(state_dict["lab"], getattr(self.trainer, "lift_remedies", False))
        self.shaping.load_state_dict(state_dict["shaping"])
        for name in self._rewards.keys() & state_dict.get("rewards", {}).keys():
            self._rewards[name].load_state_dict(state_dict["rewards"][name])

    @property
    def _rewards(self) -> dict[str, Reward]:
        mixes = {"validation": self.val_mix, "training": self.mix}
        return {f"{stage}/{reward.name}": reward for stage, mix in mixes.items() for reward in mix.rewards}

    def _started(self) -> RolloutWorker:
        """The engine starts last: vLLM may patch transformers' classes, and sizes itself by the free memory."""
        if self._worker is None:
            for mix in self._mixes:
                mix.start(self.device)
            self.engine.runs_ahead = self._runs_ahead and self._prepared_for == (self.host, "fit")
            sampler = Sampler(self.engine, self.host, self.device, self.longest)
            # A tokenizer keeps settings between calls, so two threads that work at once cannot share one.
            tokenizer = deepcopy(self.tokenizer) if self.engine.runs_ahead else self.tokenizer
            encoder = replace(self.encoder, tokenizer=tokenizer)
            agent_loop = self.multi_turn.agent_loop(encoder, self.sampling.stop_ids, self.longest)
            collector = Collector(sampler, agent_loop, self.longest, self.multi_turn.most_episodes)
            self._worker = RolloutWorker(collector, self.encoder.encode_images)
        self._worker.step = self.trainer.global_step if self.trainer else 0
        self._worker.max_staleness = self.max_staleness if self.engine.runs_ahead else 0
        return self._worker
