"""`lit-rlhf check --config FILE.yaml [--run] [--device_memory GIB] [--host_memory GIB]`

It prints what it found on standard output, goes on after a mistake where it can, and exits with 2 if the run would
fail. A misspelt metric in a callback's condition is an error; beside a callback from another package, which may log
anything, only `--run` finds it.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import TextIO

import torch
from lightning.pytorch import Callback

from lit_rlhf.checks import overview, rows
from lit_rlhf.checks.advice import misleading_settings
from lit_rlhf.checks.capacity import is_far_too_large, remedy, shortage
from lit_rlhf.checks.dry_run import DryRun
from lit_rlhf.checks.preflight import check_callbacks, check_layout, check_validation_metrics
from lit_rlhf.checks.reward_probe import try_reward
from lit_rlhf.checks.setup import GIB, Machine, Module, Setup, rewards_of
from lit_rlhf.checks.watched_metrics import check_training_metrics
from lit_rlhf.cli import printable, tell
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.options import CHECK_OPTIONS
from lit_rlhf.cli.parsing import instantiate
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.engines import TorchEngine
from lit_rlhf.errors import UsageError, require_positive, warn
from lit_rlhf.parallel.launch import check_launch
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.trainer import RLHFTrainer


def run(arguments: list[str]) -> None:
    findings = _Findings(sys.stdout)
    with plain_terminal(), redirect_stdout(sys.stderr):  # what a user's reward prints is no finding
        cli = _CheckedRun(arguments)
        if cli.trainer.is_global_zero:  # the dry run's other ranks run this command too
            _inspect(cli, findings)
        if cli.options.run and not findings.problems:
            lines = DryRun(cli.build_again, cli.datamodule, cli.trainer.run_folder.path).run()
            findings.show("Dry run", lines if cli.trainer.is_global_zero else [])
    if findings.problems:
        for problem in findings.problems[:-1]:
            tell("error", problem)
        raise UsageError(findings.problems[-1])
    if cli.trainer.is_global_zero:
        advice = "" if cli.options.run else " `check --run` does a dry run."
        print(f"Found nothing that would fail.{advice}")


class _Findings:
    def __init__(self, output: TextIO) -> None:
        self.output = output
        self.problems: list[str] = []

    def show(self, title: str, lines: Iterable[str]) -> None:
        if body := "".join(f"  {printable(line)}\n" for line in lines):
            print(f"{title}\n{body}", file=self.output, flush=True)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Go on after a mistake, so that one run of `check` shows as many as it can."""
        try:
            yield
        except UsageError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


class _CheckedRun(ConfiguredRun):
    """With `--device_memory`, CPU ranks that are never started stand in for the GPUs."""

    own_options = tuple(option.name for option in CHECK_OPTIONS)

    def __init__(self, arguments: list[str]) -> None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--run", action="store_true")
        parser.add_argument("--device_memory", type=float)
        parser.add_argument("--host_memory", type=float)
        try:
            self.options, rest = parser.parse_known_args(arguments)
        except argparse.ArgumentError as error:
            raise UsageError(f"{error}. Sizes are numbers of GiB.") from error
        require_positive(device_memory=self.options.device_memory, host_memory=self.options.host_memory)
        if self.options.run and (self.options.device_memory or self.options.host_memory):
            raise UsageError(
                "--run does a dry run on this machine, so it goes without --device_memory and --host_memory."
            )
        super().__init__("check", rest)

    def before_instantiate_classes(self) -> None:
        trainer, present = self.config.trainer, torch.cuda.device_count()
        count = _device_count(trainer.devices) or max(present, 1)
        wants_gpus = trainer.accelerator in ("cuda", "gpu") or (trainer.accelerator == "auto" and present)
        if self.options.device_memory:
            trainer.accelerator, trainer.devices = "cpu", count
            trainer.precision = trainer.precision or "bf16-mixed"
        elif wants_gpus and count > present:
            raise UsageError(
                f"The config names {count} GPUs a node, and this machine has {present}. To plan for another, "
                "give a GPU's memory in GiB: --device_memory 80. Or set trainer.accelerator and trainer.devices."
            )

    @property
    def machine(self) -> Machine:
        gpu, host = (size and size * GIB for size in (self.options.device_memory, self.options.host_memory))
        machine = Machine(gpu) if gpu else Machine.here(self.trainer.strategy.root_device)
        return replace(machine, host=host or machine.host)

    def prepare(self) -> None:
        data = self.datamodule
        if not (self.options.device_memory and self.task == "rl"):
            data.prepare(self.model)
            return
        engine, data.engine = data.engine, TorchEngine()  # vLLM and its servers are on the other machine
        try:
            data.prepare(self.model)
        finally:
            data.engine = engine

    def build_again(self) -> tuple[Module, list[Callback], Callable[..., RLHFTrainer]]:
        self.config_init = instantiate(self.parser, self.config)
        return self.config_init.model, self.config_init.trainer.callbacks or [], self.instantiate_trainer


def _inspect(cli: _CheckedRun, findings: _Findings) -> None:
    module, data, trainer, is_prepared = cli.model, cli.datamodule, cli.trainer, False
    is_rl = cli.task == "rl"
    with findings.noting():
        _try_run_folder(trainer.run_folder, cli.config.ckpt_path)
    if not cli.options.device_memory:
        _try_launch(trainer)
    with findings.noting():
        check_callbacks(module, trainer)
        check_training_metrics(module, data, trainer)
    with findings.noting():
        check_layout(module, data, trainer)
    with findings.noting():
        cli.prepare()
        is_prepared = True
        if module.policy_source.processor is not None:  # images rule more out
            check_layout(module, data, trainer)
        if is_rl:
            findings.show("The first prompt", overview.first_prompt(data))
            findings.show("Prompts", overview.prompt_lengths(data))
        else:
            findings.show("The first row", rows.first_row(data))
            findings.show("Rows", rows.row_lengths(data))
        check_validation_metrics(module, data, trainer)
    scores = []
    for reward in rewards_of(data) if is_prepared and is_rl else ():
        with findings.noting():
            scores.append(try_reward(reward, data))
    findings.show("Rewards, on made-up responses", scores)

    with findings.noting():
        setup = Setup.of(module, data, trainer, cli.machine)
        advice: Iterable[str] = ()
        if is_prepared and is_rl and setup.engine:
            with findings.noting():
                data._configure_engine(setup.engine, "fit")
                setup.engine.check_policy(module.policy_source)
        if is_prepared and is_rl:
            findings.show("Batches", overview.batch_arithmetic(module, data, trainer, setup))
            advice = misleading_settings(module, data, trainer, setup)
        elif is_prepared:
            findings.show("Batches", rows.batch_arithmetic(data, trainer, setup))
            advice = rows.misleading_settings(module, data, trainer)
        findings.show("Memory", overview.memory_table(setup))
        for sentence in advice:
            warn(sentence)
        if problem := shortage(setup):
            # The dry run measures what is only estimated here.
            if not cli.options.run or is_far_too_large(setup):
                raise UsageError(f"{problem}. {remedy(setup)}")
            warn(f"{problem}. The dry run will show.")


def _try_run_folder(folder: RunFolder, ckpt_path: str | None) -> None:
    """It only warns, as one may check the config of a run that exists, or that is for another machine."""
    checkpoint = folder.find_checkpoint(ckpt_path)
    nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        warn(f"fit could not write its run folder in {nearest}. Choose another trainer.default_root_dir.")
    elif folder.is_named and nearest == folder.path:
        try:
            with folder.claim(checkpoint, resuming=ckpt_path == "last"):
                pass
        except UsageError as error:
            warn(f"fit would refuse its run folder: {error}")


def _try_launch(trainer: RLHFTrainer) -> None:
    """It only warns, as one may check on a login node what is to run under a launcher."""
    try:
        check_launch(trainer)
    except UsageError as error:
        warn(f"fit would refuse to start like this: {error}")


def _device_count(devices: int | str | list[int]) -> int:
    """0 where it means all that there are."""
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len(str(devices).strip(",").split(","))
    return int(devices) if str(devices).isdecimal() else 0
