"""Runs unit tests on a solution that lives in another process."""

import ast
import builtins
import importlib
import os
import sys
from collections.abc import Callable
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

from .remote import Peer

PASSED = b"\npassed\n"


class _Names(dict[str, Any]):
    """The tests' built-ins, and behind them the solution's names, so that it cannot redefine `abs`."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(vars(builtins))
        self.peer = peer

    def __missing__(self, name: str) -> Any:
        return self.peer.ask("name", name)


def run_tests(peer: Peer, source: str, entry_point: str | None) -> None:
    """Says that they passed only after the last test."""
    tree, names = ast.parse(source), _Names(peer)
    tests = sys.modules["__main__"] = ModuleType("__main__")
    vars(tests).update(_modules_used(tree), __builtins__=names)
    sys.modules["solution"] = _solution_module(names)
    if entry_point and entry_point.isidentifier():
        setattr(tests, entry_point, names.__missing__(entry_point))
    for runner in ("unittest", "pytest"):  # either would look for test files, and then exit
        if f"{runner}.main" in source:
            vars(importlib.import_module(runner))["main"] = lambda *_, **__: None

    exec(compile(tree, "tests.py", "exec"), vars(tests))
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    for name, member in list(vars(tests).items()):
        if isinstance(member, FunctionType) and name not in called:
            if name == "check" and entry_point:
                member(eval(entry_point, vars(tests)))
            elif name.startswith("test"):
                _run_function(member)
        elif isinstance(member, type) and member.__module__ == "__main__":
            _run_class(member)
    if not peer.was_used:
        sys.exit("the tests never used the solution")
    sys.stdout.flush()
    os.write(1, PASSED)


def _modules_used(tree: ast.AST) -> dict[str, ModuleType]:
    """Tests often count on the solution to have imported `math`. They get the real one."""
    owners = {n.value.id for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
    assigned = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    assigned |= {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
    return {name: importlib.import_module(name) for name in (owners - assigned) & sys.stdlib_module_names}


def _solution_module(names: _Names) -> ModuleType:
    def find(name: str) -> Any:
        if name == "__all__":
            return [each for each in names.peer.ask("names") if each not in names and each not in sys.modules]
        if name.startswith("__"):
            raise AttributeError(name)
        return names.__missing__(name)

    module = ModuleType("solution")
    vars(module)["__getattr__"] = find
    return module


def _run_function(test: Callable[[], Any]) -> None:
    if isinstance(result := test(), CoroutineType):
        importlib.import_module("asyncio").run(result)


def _run_class(kind: type) -> None:
    unittest: Any = sys.modules.get("unittest")
    if unittest and issubclass(kind, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
        if problems := result.errors + result.failures:
            sys.exit(problems[0][1])
    elif kind.__name__.startswith("Test"):
        for name in dir(kind):
            if name.startswith("test"):
                _run_function(getattr(kind(), name))
