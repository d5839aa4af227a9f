"""The paths in a config, so that it works from any working folder."""

import os
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lit_rlhf.cli.configs import Config, read_configs
from lit_rlhf.errors import UsageError
from lit_rlhf.history.config import CONFIG_FILE
from lit_rlhf.history.reading import METRICS_FILE
from lit_rlhf.plugins import search_working_folder

_MODEL_OPTIONS = ("policy", "critic", "teacher", "model", "chat_template")
_FUNCTION_OPTIONS = ("function", "rollout_function", "tools", "environment", "advantage", "policy_loss")


def locate(file: str | Path, config_folders: list[Path]) -> str:
    """A file as named; failing that, beside a config or its folder, so that a config works from anywhere."""
    places = [Path(), *(place for folder in reversed(config_folders) for place in (folder, folder.parent))]
    with suppress(OSError, RuntimeError):  # a name that no file can have, which reading it will report
        for place in places:
            if (path := place / Path(file).expanduser()).exists():
                return str(path.absolute())
    return str(file)


def make_absolute(options: Any) -> None:
    """In place, for a run's saved config: each model's folder, and each function's file, at any depth."""
    if isinstance(options, list | dict):
        for each in options.values() if isinstance(options, dict) else options:
            make_absolute(each)
    for name, value in list(vars(options).items()) if isinstance(options, Namespace) else ():
        if name in ("models", "tools") and isinstance(value, list):
            options[name] = [_absolute("model" if name == "models" else name, each) for each in value]
        if name == "environment" and isinstance(value, dict):
            options[name] = {key: _absolute(name, each) for key, each in value.items()}
        if not isinstance(value, str):
            make_absolute(value)
        else:
            options[name] = _absolute(name, value)


def _absolute(option: str, value: Any) -> Any:
    return str(Path(value).absolute()) if isinstance(value, str) and _names_a_path(option, value) else value


def _names_a_path(option: str, value: str) -> bool:
    if option == "chat_template" and os.path.isfile(value):  # noqa: PTH113
        return True
    if option in _MODEL_OPTIONS:  # and not a name on the hub, or a judge's
        return any(os.path.isfile(f"{value}/{name}config.json") for name in ("", "adapter_"))  # noqa: PTH113
    return option in _FUNCTION_OPTIONS and ".py:" in value


def final_policy(model: str) -> str:
    """A run folder stands for its result."""
    if not os.path.isfile(f"{model}/{METRICS_FILE}") or _names_a_path("model", model):  # noqa: PTH113
        return model
    if not Path(model, "policy").is_dir():
        is_reward = Path(model, "reward_model").is_dir()
        why = "It trained a reward model." if is_reward else "`lit-rlhf export` writes one from its newest checkpoint."
        raise UsageError(f"The run {model} has no policy/. {why}")
    return str(Path(model, "policy"))


def search_for_imports(config: Config, flags: list[str]) -> None:
    """Before parsing, which imports the user's classes: from the working folder, and then from `import_from`."""
    search_working_folder()
    folder = config.get("import_from")
    for flag, following in pairwise([*flags, ""]):
        name, has_value, value = flag.partition("=")
        if name == "--import_from":
            folder = value if has_value else following
    if (found := _existing(folder)) and found not in sys.path:
        sys.path.append(found)


def folder_of_imports(named: str | None) -> str:
    """For a run's saved config: the folder in which its modules can be found again."""
    return _existing(named) or str(Path.cwd())


def _existing(folder: Any) -> str | None:
    path = os.path.expanduser(folder) if isinstance(folder, str) else ""  # noqa: PTH111  (these two never raise)
    return str(Path(path).absolute()) if os.path.isdir(path) else None  # noqa: PTH112


def folder_to_resume(config_files: list[Path], named: Any) -> Any:
    """A run's own config means the folder that it lies in now, unless another was named after it."""
    for file in config_files:
        if file.name == CONFIG_FILE and file.with_name(METRICS_FILE).exists():
            trainer = read_configs([file]).get("trainer")
            if isinstance(trainer, dict) and str(trainer.get("default_root_dir")) == str(named):
                return str(file.parent)
    return named
