"""Demonstrations or preference pairs in, flat batches out."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule

from lit_rlhf.data.layouts import Layouts
from lit_rlhf.data.screening import OVERLONG_CHOICES, Screening
from lit_rlhf.data.sequences import RowEncoder
from lit_rlhf.data.turns import TurnEncoder
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive
from lit_rlhf.host import ModelSource, SupervisedHost, TextFormat
from lit_rlhf.models.loading import context_length, load_causal_config, load_tokenizer, stop_token_ids
from lit_rlhf.models.processor import Processor
from lit_rlhf.prompts.batches import PromptBatch, TrainingBatches, ValidationBatches
from lit_rlhf.prompts.columns import Record
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.prompts.files import TRAINING_SPLITS, VALIDATION_SPLITS, Files, as_sources, held_out_files
from lit_rlhf.prompts.store import PromptStore
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.tasks import TASKS


class SupervisedDataModule(LightningDataModule):
    """What the DataModules of demonstrations and of pairs share.

    Args:
        train_files: A JSONL, JSON, parquet, CSV or TSV file, a Hugging Face dataset as NAME[:CONFIG][:SPLIT], or a
            list of them. From Python, also a dataset object or a list of dicts.
        val_files: Held-out rows, likewise.
        batch_size: Rows in one update, over all ranks together.
        test_files: The rows of `Trainer.test` and `Trainer.predict`. By default `val_files`.
        max_tokens: The longest sequence, prompt included. By default, what the model has room for.
        overlong_rows: `drop` longer rows and count them, `cut` off their ends, or `refuse`.
        chat: Send rows of text through the chat template. By default, those of HH-RLHF and Alpaca, if it has one.
        system_prompt: A system message for chats that have none. Implies `chat`.
        chat_template: A Jinja file, or another model, whose chat template replaces the policy's. The result keeps it.
        chat_template_args: Arguments of the chat template, such as `enable_thinking` or `tools`.
        shuffle: Take the training rows in a new order each epoch.
        prompt_column: The prompt's column, if it has none of the usual names.
        file_encoding: The encoding of the text files, such as cp1251. By default it is detected.
        image_column: The column of images, or false for none. By default `images` or `image`.
        processor_args: Arguments of a vision-language model's processor, such as `max_pixels` or `do_image_splitting`.
    """

    of_pairs: ClassVar[bool]

    def __init__(
        self,
        train_files: Files = None,
        val_files: Files = None,
        batch_size: int = 64,
        *,
        test_files: Files = None,
        max_tokens: int | None = None,
        overlong_rows: str = "drop",
        chat: bool | None = None,
        system_prompt: str | None = None,
        chat_template: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        shuffle: bool = True,
        prompt_column: str | None = None,
        file_encoding: str | None = None,
        image_column: bool | str | None = None,
        processor_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        require_between(2, max_tokens=max_tokens)
        require_choice("overlong_rows", overlong_rows, OVERLONG_CHOICES)
        self.train_files, self.val_files, self.test_files = map(as_sources, (train_files, val_files, test_files))
        self.batch_size, self.shuffle = batch_size, shuffle
        self.max_tokens, self.overlong_rows = max_tokens, overlong_rows
        self.chat_template, self.chat_template_args = chat_template, chat_template_args or {}
        self.layouts = Layouts(self.of_pairs, {"prompt": prompt_column}, chat, system_prompt, file_encoding)
        self.layouts, self.processor_args = replace(self.layouts, image_column=image_column), processor_args
        self._prepared_for: tuple[Any, str] | None = None
        self._before_batch: tuple[int, dict[str, int]] | None = None

    def prepare(self, host: Any, stage: str = "fit") -> None:
        """Read and check all that needs no weights. `setup` does this, unless it was done before."""
        if self._prepared_for == (host, stage):
            return
        kinds = [kind.__name__ for kind in type(self).__mro__]
        tasks = [name for name, task in TASKS.items() if task.data in kinds]
        if not (isinstance(host, SupervisedHost) and host.task in tasks):
            raise UsageError(f"{type(self).__name__} is for {' and '.join(tasks)}, not for {type(host).__name__}.")
        held_out = held_out_files(stage, self.train_files, self.val_files, self.test_files)
        config, self.tokenizer = load_causal_config(host.policy_source), load_tokenizer(host.policy_source)
        if self.chat_template is not None:
            self.tokenizer.chat_template = _read_template(self.chat_template)
        limit = min(filter(None, (self.max_tokens, context_length(config))), default=None)
        options = {"template_args": self.chat_template_args, "vocabulary": config.get_text_config().vocab_size}
        processor = Processor(host.policy_source, self.processor_args)
        prompts = PromptEncoder(self.tokenizer, processor=processor, **options)
        turns = TurnEncoder(prompts, stop_token_ids(host.policy_source, self.tokenizer))
        self.encoder = RowEncoder(turns, self.of_pairs, host.trained_role == "reward_model", limit)
        self.layouts = replace(self.layouts, row_columns=host.row_columns)

        train, training = self._load(self.train_files if stage == "fit" else [], "training", TRAINING_SPLITS)
        val, validation = self._load(held_out, "validation", VALIDATION_SPLITS)
        processor.attach_to(host, self.layouts.image_column)
        seed, self.longest = int(os.environ.get("PL_GLOBAL_SEED", 0)), max(training.longest, validation.longest)
        earlier = self.train_batches if self._prepared_for and self._prepared_for[0] is host else None
        self.train_batches: RowBatches = RowBatches(train, self.batch_size, seed, self.shuffle, training.digest)
        if earlier:  # a validation or a test between two fits keeps the place in the data
            self.train_batches = earlier
        self.val_batches = ValidationBatches(val, self.batch_size)
        if stage == "fit":
            host.take_text_format(TextFormat(self.tokenizer, turns.end_of_turn if training.has_chat else None))
        self._prepared_for = (host, stage)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.prepare(self.trainer.lightning_module, stage)
        if not self.val_batches:
            self.trainer.limit_val_batches = 0

    def train_dataloader(self) -> TrainingBatches:
        return self.train_batches

    def val_dataloader(self) -> ValidationBatches:
        return self.val_batches

    test_dataloader = predict_dataloader = val_dataloader

    def on_before_batch_transfer(self, batch: PromptBatch, dataloader_idx: int) -> SupervisedBatch:
        if batch.for_training:
            self._before_batch = self.trainer.global_step if self.trainer else 0, self.train_batches.state_dict()
            self.train_batches.advance()
        return self.encoder.collate(batch.prompts)

    def take_back_batch(self, step: int) -> None:
        """Before a save after an error, so that a batch which was never learnt from comes again."""
        if self._before_batch is not None and self._before_batch[0] == step:
            self.train_batches.load_state_dict(self._before_batch[1])

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.train_batches.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            if self.trainer.max_epochs not in (None, -1):
                self.train_batches.require_same_epochs(state_dict["batches"])
            self.train_batches.load_state_dict(state_dict["batches"])

    def _load(self, sources: Sequence[Any], name: str, splits: Sequence[str]) -> tuple[PromptStore, Screening]:
        layouts = replace(self.layouts, has_template=bool(self.tokenizer.chat_template))
        screening = Screening(self.encoder, self.overlong_rows, name)
        return PromptStore.of(screening(map(self._require_template, layouts.read(sources, splits)))), screening

    def _require_template(self, record: Record) -> Record:
        if not (isinstance(record.content, str) or self.tokenizer.chat_template) and record.content:
            raise UsageError(
                f"{record.origin} is a chat, but {self.tokenizer.name_or_path} has no chat template. "
                "Give it one with data.chat_template: a Jinja file, or a model that has one."
            )
        return record

    def _name_columns(self, **columns: str | None) -> None:
        self.layouts = replace(self.layouts, named={**self.layouts.named, **columns})


class DemonstrationDataModule(SupervisedDataModule):
    """Conversations, or prompts with their completions, for `SFTModule`.

    Args:
        completion_column: The completion's column, if it has none of the usual names.
    """

    of_pairs = False

    def __init__(
        self,
        train_files: Files = None,
        val_files: Files = None,
        batch_size: int = 64,
        *,
        completion_column: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(train_files, val_files, batch_size, **options)
        self._name_columns(completion=completion_column)


class PreferenceDataModule(SupervisedDataModule):
    """Pairs of a chosen and a rejected response, for `RewardModule` and `DPOModule`.

    Args:
        chosen_column: The better response's column, if it is not `chosen`.
        rejected_column: The worse one's, if it is not `rejected`.
    """

    of_pairs = True

    def __init__(
        self,
        train_files: Files = None,
        val_files: Files = None,
        batch_size: int = 64,
        *,
        chosen_column: str | None = None,
        rejected_column: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(train_files, val_files, batch_size, **options)
        self._name_columns(chosen=chosen_column, rejected=rejected_column)


class RowBatches(TrainingBatches):
    """An epoch has every row, so its last batch may be smaller."""

    size_option, keeps_rest = "batch_size", True


def _read_template(name: str) -> str:
    if Path(name).is_file() or name.endswith(".jinja"):
        return Path(name).read_text(encoding="utf-8-sig")
    if not (template := load_tokenizer(ModelSource(name)).chat_template):
        raise UsageError(f"data.chat_template is {name}, which has no chat template.")
    return template
