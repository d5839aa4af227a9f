"""The help of `fit`, `validate` and `check`. It is read from the source, since importing torch takes seconds."""

import ast
import shutil
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lit_rlhf import _HOMES
from lit_rlhf.errors import require_choice
from lit_rlhf.tasks import TASKS


class Option(NamedTuple):
    name: str
    default: Any
    help: str


RUN_OPTIONS = (
    Option("task", "rl", "What is trained: rl, sft, reward or dpo. With --help, it shows that task's options."),
    Option("ckpt_path", None, "A checkpoint, or `last` for the run folder's newest."),
    Option("checkpoint_every", 50, "Iterations between checkpoints."),
    Option("keep_checkpoints", 2, "How many of the newest checkpoints stay on disk."),
    Option("save_rollouts", True, "Write every response to the run folder."),
    Option("lift_remedies", False, "On a resume, undo what callbacks did to the rate, the KL and the rewards."),
    Option("import_from", None, "A folder with your modules, besides the working one. A run's config names its own."),
)
CHECK_OPTIONS = (
    Option("run", None, "Also do a dry run: two iterations at the longest lengths, a save, a resume and a rollback."),
    Option("device_memory", None, "Plan for GPUs of this many GiB each, which need not be here."),
    Option("host_memory", None, "Plan for nodes with this many GiB of host memory."),
)
# Lightning's own help speaks of steps and batches, and lists much that RLHF has no use for.
TRAINER_OPTIONS = (
    Option("trainer.default_root_dir", None, "The run folder itself. By default, a new one under runs/."),
    Option("trainer.max_steps", None, "The run's length, in iterations."),
    Option("trainer.max_epochs", None, "The run's length, in passes over the data. With no limit at all, one."),
    Option("trainer.max_time", None, "The run's length, as DD:HH:MM:SS."),
    Option("trainer.val_check_interval", 20, "Iterations between validations, or a fraction of an epoch."),
    Option("trainer.num_sanity_val_steps", -1, "Validation batches before training: -1 for all, or 0."),
    Option("trainer.accelerator", "auto", "cpu or cuda."),
    Option("trainer.devices", "auto", "Processes on each node. More than one in all means FSDP2."),
    Option("trainer.num_nodes", 1, "The number of machines."),
    Option("trainer.precision", None, "32-true, or bf16-mixed over fp32 weights, the default on a GPU that has it."),
    Option("trainer.strategy", "auto", "ShardedStrategy, for model parallelism, hybrid sharding or CPU offload."),
    Option("trainer.callbacks+", None, "Adds a callback. The presets in callbacks/ do it as a --config."),
    Option("trainer.logger+", None, "Adds a logger, such as WandbLogger or TensorBoardLogger."),
)
COMMON_OPTIONS = (
    Option("config", None, "A YAML file of these options. Repeat it: later files win, and flags win over all."),
    Option("print_config", None, "Print the config that files and flags come to, and exit."),
    Option("seed_everything", 0, "On one machine, the same seed gives the same synchronous run."),
)
_MODULES = _HOMES | {"SupervisedModule": "modules.supervised", "SupervisedDataModule": "data.datamodules"}
PYTHON_ONLY = ("tokenizer", "test_files")  # arguments that no command has a use for
_MORE = """A class's own arguments:
  lit-rlhf {command} --data.engine.help VLLMEngine
  lit-rlhf {command} --data.rewards.help CodeReward
  lit-rlhf {command} --trainer.callbacks.help Rollback
  lit-rlhf {command} --trainer.strategy.help ShardedStrategy
Every option of Lightning's Trainer too, with types: lit-rlhf {command} --help-all"""


def task_in(flags: list[str], configured: Any = None) -> str:
    """The last `--task`, or else the configs'."""
    task = configured or "rl"
    for flag, following in pairwise([*flags, ""]):
        name, has_value, value = flag.partition("=")
        if name == "--task":
            task = value if has_value else following
    require_choice("task", str(task), TASKS)
    return task


def help_text(command: str, purpose: str, arguments: list[str]) -> str:
    task = task_in(arguments)
    width = min(max(shutil.get_terminal_size().columns, 60), 120) - 1
    groups = {
        "The run": (*(CHECK_OPTIONS if command == "check" else ()), *COMMON_OPTIONS, *RUN_OPTIONS),
        "The model and its updates": tuple(class_options("model", task)),
        "Prompts, sampling and rewards" if task == "rl" else "The data": tuple(class_options("data", task)),
        "Length and hardware": TRAINER_OPTIONS,
    }
    lines = [
        f"usage: lit-rlhf {command} --config FILE.yaml [--OPTION VALUE ...]",
        "",
        f"{purpose[0].upper() + purpose[1:]}.",
    ]
    for title, options in groups.items():
        lines += ["", f"{title}:"]
        for name, default, text in options:
            shown = "" if default in (None, ()) else f" (default: {str(default).lower()})"
            flag, indent = f"  --{name}  ", " " * (width // 3)
            if len(flag) > len(indent):
                lines.append(flag.rstrip())
                flag = ""
            first = flag.ljust(len(indent))
            lines += textwrap.wrap(text + shown, width, initial_indent=first, subsequent_indent=indent)
    return "\n".join([*lines, "", _MORE.format(command=command)])


def class_options(section: str, task: str = "rl") -> Iterator[Option]:
    options = _arguments(TASKS[task].module if section == "model" else TASKS[task].data).values()
    return (each._replace(name=f"{section}.{each.name}") for each in options if each.name not in PYTHON_ONLY)


def _arguments(name: str) -> dict[str, Option]:
    """Of this class's constructor, after those of its base class."""
    from docstring_parser.google import parse

    file = Path(__file__).parents[1].joinpath(*_MODULES[name].split(".")).with_suffix(".py")
    tree = ast.parse(file.read_text(encoding="utf-8"))
    kind = next(node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    helps = {each.arg_name: each.description or "" for each in parse(ast.get_docstring(kind) or "").params}
    found = _arguments(base) if (base := ast.unparse(kind.bases[0])) in _MODULES else {}
    for arguments in (n.args for n in kind.body if isinstance(n, ast.FunctionDef) and n.name == "__init__"):
        positional = arguments.args[1:]
        defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
        for argument, default in zip([*positional, *arguments.kwonlyargs], defaults, strict=True):
            text = " ".join(helps.get(argument.arg, "").split())
            found.setdefault(argument.arg, Option(argument.arg, default and ast.literal_eval(default), text))
    return found
