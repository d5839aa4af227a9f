"""Builds module, data and trainer from configs and flags, on LightningCLI."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rlhf.cli.classes import require_values
from lit_rlhf.cli.options import RUN_OPTIONS
from lit_rlhf.cli.parsing import Parser, instantiate, parse, split_configs, without_replaced_callbacks
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, first_line, require_between
from lit_rlhf.history.secrets import remember_secrets
from lit_rlhf.module import RLHFModule
from lit_rlhf.trainer import DEFAULTS, RLHFTrainer


class ConfiguredRun(LightningCLI):
    model: RLHFModule
    datamodule: RolloutDataModule
    trainer: RLHFTrainer
    own_options: tuple[str, ...] = ()  # those that a command takes before these

    def __init__(self, command: str, arguments: list[str]) -> None:
        super().__init__(
            RLHFModule,
            RolloutDataModule,
            save_config_callback=None,
            trainer_defaults=DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": f"lit-rlhf {command}", "description": None, "dump_header": None},
            args=["--help"] if "--help-all" in arguments else arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, default, text in RUN_OPTIONS:
            kind = str | None if default is None else type(default)
            parser.add_argument(f"--{name}", type=kind, default=default, help=text)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config_files, flags = split_configs(args)
        config = self.config = parse(parser, config_files, flags, self.own_options)
        remember_secrets(options := config.as_dict())
        require_values(options, RLHFTrainer, "")
        for section, kind in (("model", RLHFModule), ("data", RolloutDataModule), ("trainer", RLHFTrainer)):
            require_values(options[section], kind, f"{section}.")
        require_between(0, 2**32 - 1, seed_everything=config.seed_everything)
        config.trainer.callbacks = without_replaced_callbacks(config.trainer.callbacks)
        folders = [file.absolute().parent for file in config_files]
        for option in ("train_files", "val_files"):
            files = config.data[option]
            if files is not None:
                config.data[option] = [_locate(f, folders) for f in (files if isinstance(files, list) else [files])]

    def instantiate_classes(self) -> None:
        self.config_init = instantiate(self.parser, self.config)
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> RLHFTrainer:
        ours = {name: self.config[name] for name, _, _ in RUN_OPTIONS if name != "ckpt_path"}
        options = {**self.config_init.trainer, **ours, **kwargs}
        try:
            return RLHFTrainer(config=self._resolved_config(), **options)
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:  # the last for SLURM's --ntasks
            raise UsageError(first_line(error)) from error

    def _resolved_config(self) -> str:
        config = self.config.clone()
        config.ckpt_path = None
        # In a comment: written as values, they would outlast a change of algorithm.
        in_force = self.model.algorithm.options_in_force() | {"kl_estimator": self.model.penalty.estimator}
        notes = [f"#   {option}: {value}\n" for option, value in in_force.items() if config.model[option] is None]
        header = "# The model options that are null below came to:\n" + "".join(notes)
        return header + self.parser.dump(config, skip_unset=False)


def _locate(file: str | Path, config_folders: list[Path]) -> str:
    """A file as named; failing that, beside a config or its folder, so that a config works from anywhere."""
    places = [Path(), *(place for folder in reversed(config_folders) for place in (folder, folder.parent))]
    with suppress(OSError, RuntimeError):  # a name that no file can have, which reading it will report
        for place in places:
            if (path := place / Path(file).expanduser()).exists():
                return str(path.absolute())
    return str(file)
