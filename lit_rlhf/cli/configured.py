"""Builds module, data and trainer from configs and flags, on LightningCLI."""

from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lit_rlhf
from lit_rlhf.callbacks.base import for_task
from lit_rlhf.cli.classes import require_values
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.cli.options import PYTHON_ONLY, RUN_OPTIONS, task_in
from lit_rlhf.cli.parsing import Parser, instantiate, parse, split_configs, without_replaced_callbacks
from lit_rlhf.cli.paths import folder_of_imports, folder_to_resume, locate, make_absolute
from lit_rlhf.errors import UsageError, first_line, require_between
from lit_rlhf.history.secrets import remember_secrets
from lit_rlhf.modules.rl import RLHFModule
from lit_rlhf.tasks import TASKS
from lit_rlhf.trainer import DEFAULTS, RLHFTrainer


class ConfiguredRun(LightningCLI):
    model: Any  # the task's module and DataModule
    datamodule: Any
    trainer: RLHFTrainer
    own_options: tuple[str, ...] = ()  # those that a command takes before these

    def __init__(self, command: str, arguments: list[str]) -> None:
        config_files, flags = split_configs(arguments)
        self.task = task_in(flags, read_configs(config_files).get("task"))
        self.classes = dict(zip(("model", "data"), (getattr(lit_rlhf, name) for name in TASKS[self.task]), strict=True))
        super().__init__(
            self.classes["model"],
            self.classes["data"],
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

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{option}": value for option, value in self.trainer_defaults.items()})
        # In a config, the policy is a name and never a model that is loaded.
        parser.add_argument("--model.policy", type=str, required=True, help="A Hugging Face model, by name or path.")
        for section, kind in self.classes.items():
            parser.add_class_arguments(
                kind, section, fail_untyped=False, sub_configs=True, skip={"policy", *PYTHON_ONLY}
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
        for section, kind in (self.classes | {"trainer": RLHFTrainer}).items():
            require_values(options[section], kind, f"{section}.")
        require_between(0, 2**32 - 1, seed_everything=config.seed_everything)
        config.trainer.callbacks = without_replaced_callbacks(config.trainer.callbacks)
        if config.ckpt_path == "last" and not any(flag.startswith("--trainer.default_root_dir") for flag in flags):
            config.trainer.default_root_dir = folder_to_resume(config_files, config.trainer.default_root_dir)
        folders = [file.absolute().parent for file in config_files]
        for option in ("train_files", "val_files"):
            files = config.data[option]
            if files is not None:
                config.data[option] = [locate(f, folders) for f in (files if isinstance(files, list) else [files])]

    def instantiate_classes(self) -> None:
        self.config_init = instantiate(self.parser, self.config)
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> RLHFTrainer:
        ours = {
            name: self.config[name] for name, _, _ in RUN_OPTIONS if name not in ("task", "ckpt_path", "import_from")
        }
        options = {**self.config_init.trainer, **ours, **kwargs}
        options["callbacks"] = for_task(options["callbacks"] or [], self.task)
        try:
            return RLHFTrainer(config=self._resolved_config(), **options)
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:  # the last for SLURM's --ntasks
            raise UsageError(first_line(error)) from error

    def _resolved_config(self) -> str:
        config = self.config.clone()
        config.ckpt_path, config.lift_remedies = None, False  # both are for this start only
        config.import_from = folder_of_imports(config.import_from)
        for section in (config.model, config.data):
            make_absolute(section)
        if not isinstance(self.model, RLHFModule):
            return self.parser.dump(config, skip_unset=False)
        # In a comment: written as values, they would outlast a change of algorithm.
        in_force = self.model.algorithm.options_in_force() | {"kl_estimator": self.model.penalty.estimator}
        notes = [f"#   {option}: {value}\n" for option, value in in_force.items() if config.model[option] is None]
        header = "# The model options that are null below came to:\n" + "".join(notes)
        return header + self.parser.dump(config, skip_unset=False)
