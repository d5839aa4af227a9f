"""What each page of the reference holds."""

import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import lit_rlhf
from lit_rlhf import callbacks, conditions, engines, rewards
from lit_rlhf.cli import COMMANDS, options
from lit_rlhf.logs import trainers
from lit_rlhf.report import diagnosis
from lit_rlhf.report.faults import Faults
from lit_rlhf.sampling.episode import Episode
from lit_rlhf.tasks import TASKS
from lit_rlhf.tools.formats import FORMATS
from scripts.reference.markdown import (
    arguments_table,
    class_section,
    description,
    details,
    joined,
    parser_table,
    table,
)
from scripts.reference.metrics import METRICS

FOLDER = Path(__file__).parents[2] / "docs/reference"
NOTICE = "<!-- Generated from the code by `python -m scripts.reference`. Edit the docstrings, not this file. -->"


def pages() -> dict[str, str]:
    writers = {
        "commands": _commands,
        "options": _options,
        "metrics": _metrics,
        "callbacks": _callbacks,
        "conditions": _conditions,
        "rewards": _rewards,
        "episodes": _episodes,
        "diagnoses": _diagnoses,
        "files": _files,
        "logs": _logs,
    }
    return {f"{name}.md": joined(NOTICE, *write()) + "\n" for name, write in writers.items()}


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield table(("command", "does"), [(f"[`{name}`](#{name})", purpose) for name, purpose in COMMANDS.items()])
    yield "`fit`, `validate`, `check` and `compare` take configs and flags with [these options](options.md)."
    for name in COMMANDS:
        module = pkgutil.resolve_name(f"lit_rlhf.cli.{name.replace('-', '_')}")
        yield joined(f"## {name}", description(module))
        if hasattr(module, "make_parser"):
            yield parser_table(module.make_parser())
        if name == "check":
            yield joined(_flags(options.CHECK_OPTIONS), details("checks.advice"))


def _options() -> Iterator[str]:
    yield "# Options"
    yield "Each option is a flag, such as `--model.actor_lr 1e-5`, and a key of a config. An empty default is null."
    yield joined("## The run", _flags((*options.COMMON_OPTIONS, *options.RUN_OPTIONS)))
    yield joined("## Length and hardware", "Lightning's other options work too.", _flags(options.TRAINER_OPTIONS))
    yield joined("## Task rl", description(lit_rlhf.RLHFModule), _flags(options.class_options("model")))
    yield joined("### Prompts, sampling and rewards", _flags(options.class_options("data")))

    tasks = {
        task: [*options.class_options("model", task), *options.class_options("data", task)]
        for task in TASKS
        if task != "rl"
    }
    shared = [option for option in tasks["sft"] if all(option in each for each in tasks.values())]
    yield joined("## SFT, reward models and DPO", "An iteration of these tasks is one update.", _flags(shared))
    for task, its_options in tasks.items():
        module = getattr(lit_rlhf, TASKS[task].module)
        yield joined(f"### Task {task}", description(module), _flags(o for o in its_options if o not in shared))

    yield joined("## Engines", "Choose one with `--data.engine NAME`, and set `--data.engine.ARGUMENT`.")
    yield from (class_section(kind, level="###") for kind in _subclasses(engines, engines.Engine))
    yield joined("## Parallelism", "Choose it with `--trainer.strategy`, and set `--trainer.strategy.ARGUMENT`.")
    yield class_section(lit_rlhf.ShardedStrategy, level="###")


def _metrics() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "Every metric covers all ranks. KLs and entropies are in nats per token that the policy wrote. "
        "Losses, norms and clip fractions are means over the iteration's updates. "
        "Two runs with one seed differ only under `time/`."
    )
    for title, meanings in METRICS.items():
        rows = [(", ".join(f"`{name}`" for name in names.split()), meaning) for names, meaning in meanings.items()]
        yield joined(f"## {title}", table(("name", "meaning"), rows))


def _callbacks() -> Iterator[str]:
    yield joined("# Callbacks", "[The manual](../callbacks.md) says how they work together.")
    yield from _family(callbacks, callbacks.StabilityCallback)
    yield joined("## Experiments and causes", details("causes.root_cause"))


def _conditions() -> Iterator[str]:
    yield joined("# Conditions", "These go in a callback's [`when`](../callbacks.md#conditions).")
    yield from _family(conditions, conditions.Condition)


def _rewards() -> Iterator[str]:
    yield joined("# Rewards", "These go in [`data.rewards`](../rewards.md), by class or by short name.")
    names = [(f"`{short}`", f"[`{kind}`](#{kind.lower()})") for short, kind in rewards.SHORT_NAMES.items()]
    yield table(("short name", "class"), [*names, ("`file.py:name`", "[`FunctionReward`](#functionreward)")])
    yield from _family(rewards, rewards.Reward)
    yield joined("## The code sandbox", details("rewards.code.sandbox"))
    yield joined("## Missing scores", details("rewards.missing"))


def _episodes() -> Iterator[str]:
    yield joined("# Episodes", "[The manual](../agents.md) has examples.")
    yield joined("## Episode", description(Episode))
    attributes = inspect.cleandoc(Episode.__doc__ or "").partition("Attributes:\n")[2]
    rows = [" ".join(entry.split()).split(": ", 1) for entry in attributes.replace("\n        ", " ").splitlines()]
    for name in ("generate", "add", "add_message", "add_messages", "set_prompt", "address", "text", "tokens_left"):
        rows.append([_call(name, member := vars(Episode)[name]), description(member).replace("\n\n", " ")])
    yield table(("member", "meaning"), [(f"`{name}`", meaning) for name, meaning in rows])
    yield joined("## Environments", details("tools.environments"))
    yield joined("## The OpenAI-compatible endpoint", details("sampling.openai_chat"))
    yield joined("## Tool call formats", f"`data.tool_call_format` is one of `{'`, `'.join(FORMATS)}`.")


def _diagnoses() -> Iterator[str]:
    yield joined("# Diagnoses", details("report.diagnosis"), "## Faults")
    causes = (Faults.outage, Faults.mismatch, Faults.divergence, Faults.winning_penalty)
    effects = (Faults.hacking, Faults.sign, Faults.entropy_collapse, Faults.runaway, Faults.lost_score)
    yield "\n".join("- " + description(fault).replace("\n\n", " ") for fault in (*causes, *effects))
    yield joined("## Other verdicts", description(diagnosis._without_fault))
    yield joined("## SFT, reward models and DPO", details("report.supervised"))
    yield joined("## Score drops", details("report.score_drop"))
    yield joined("## Long runs", details("report.downsampling"))
    yield joined("## The page", details("report.page"))


def _files() -> Iterator[str]:
    yield "# Files"
    yield from _sections(
        ("Prompt files", "prompts.files"),
        ("CSV and TSV", "prompts.csv_rows"),
        ("Large files", "prompts.loading"),
        ("Demonstrations and preference pairs", "data.layouts"),
        ("Configs", "cli.configs"),
        ("The run folder", "run.folder"),
        ("Checkpoints", "run.saving"),
        ("Warnings of a full disk, a leak or a hang", "run.resource_monitor"),
        ("Loggers", "run.tracking"),
        ("Keys", "history.secrets"),
    )


def _logs() -> Iterator[str]:
    yield "# Logs of other trainers"
    yield from _sections(
        ("Formats", "logs.formats"),
        ("Steps and restarts", "logs.restarts"),
        ("The last healthy step", "history.restore_point"),
        ("Names", "logs.trainers"),
    )
    known = {
        "verl": trainers.VERL,
        "TRL's GRPO and RLOO": trainers.TRL,
        "TRL's PPO": trainers.TRL_PPO,
        "TRL's first PPO trainer": trainers.TRL_FIRST_PPO,
        "transformers' Trainer": trainers.TRANSFORMERS,
        "ms-swift": trainers.SWIFT,
        "OpenRLHF": trainers.OPENRLHF,
        "An unknown trainer": trainers.UNKNOWN,
    }
    for title, trainer in known.items():
        rows = [(f"`{ours}`", f"`{'`, `'.join(theirs)}`") for ours, theirs in trainer.metrics.items()]
        yield joined(f"### {title}", table(("ours", "theirs, as patterns, best first"), rows))


def _sections(*titles_and_modules: tuple[str, str]) -> Iterator[str]:
    return (joined(f"## {title}", details(module)) for title, module in titles_and_modules)


def _flags(some: Iterable[options.Option]) -> str:
    return arguments_table(((f"--{name}", default, text) for name, default, text in some), "option")


def _family(package: ModuleType, base: type) -> Iterator[str]:
    yield class_section(base)
    yield "The classes below take these arguments too, but the first of them only where it is listed."
    yield from (class_section(kind, shared=base) for kind in _subclasses(package, base))


def _subclasses(package: ModuleType, base: type) -> list[type]:
    offered = (getattr(package, name) for name in package.__all__)
    return [kind for kind in offered if inspect.isclass(kind) and issubclass(kind, base) and kind is not base]


def _call(name: str, member: object) -> str:
    if not inspect.isfunction(member):
        return name
    _, *parameters = inspect.signature(member).parameters
    return f"{'await ' * inspect.iscoroutinefunction(member)}{name}({', '.join(parameters)})"
