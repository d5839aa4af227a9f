"""Loads a user's function from the name that a config gives it."""

import importlib
import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from lit_rlhf.errors import UsageError, first_line, require_choice, suggest


def load_function(path: str) -> Callable[..., Any]:
    """Load `package.module.function`, `package.module:function` or `file.py:function`."""
    return load_member(path, callable)


def load_member(path: str, is_right: Callable[[Any], bool], kind: str = "function") -> Any:
    home, _, name = path.rpartition(":" if ":" in path else ".")
    if not home or path.endswith(".py"):
        raise UsageError(f"{path!r} names no {kind}. Write file.py:{kind} or package.module.{kind}.")
    try:
        owner = _load_file(Path(home)) if home.endswith(".py") else _import(home)
    except Exception as error:
        raise UsageError(f"Cannot load {path}: {type(error).__name__}: {first_line(error)}") from error
    found = getattr(owner, name, None)
    if not is_right(found):
        public = [member for member in dir(owner) if not member.startswith("_")]
        raise UsageError(f"{home} has no {kind} {name!r}.{suggest(name, public)}")
    return found


def choose_function(
    option: str, choice: str | Callable[..., Any], built_in: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """The function that `choice` stands for: itself, an import path, or a built-in name."""
    if callable(choice):
        return choice
    if "." in choice or ":" in choice:
        return load_function(choice)
    require_choice(option, choice, built_in)
    return built_in[choice]


def search_working_folder() -> None:
    """An installed command, unlike `python -m`, does not import from there."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()


def _import(name: str) -> object:
    search_working_folder()
    return pkgutil.resolve_name(name)


def _load_file(file: Path) -> ModuleType:
    return _run_file(file.resolve(), file.read_bytes())


@cache
def _run_file(file: Path, source: bytes) -> ModuleType:
    """Once for each version of it, so that its tools and rewards share its state, as they would after an import."""
    name = f"{file.stem}_{zlib.crc32(bytes(file)):x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    # As when it runs as a script, the file may import its neighbours.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
