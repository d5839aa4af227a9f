"""Breaks modules on purpose and lists the breaks that no test notices: python -m benchmarks.mutations training.metrics

A name is a module or a package inside lit_rlhf. The tests are collected once, and each mutant is a fork that changes
its module in memory, runs the tests that reach the changed line, and stops at the first failure. Tests that build a
model are left out.
"""

import argparse
import ast
import copy
import gc
import importlib
import inspect
import os
import pkgutil
import signal
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import pytest

ROOT = Path(__file__).parents[1]
MATHS = [
    *(f"algorithms.{name}" for name in ("advantages", "kl", "losses", "masked", "objective", "presets")),
    *("training.advantages", "training.moments", "training.metrics", "models.head", "sampling.shaping"),
]
# A module's tests are those in its package's folder under tests/, and these.
MORE_TESTS = {
    "algorithms": ["tests/test_reference_values.py", "tests/callbacks/test_kl_control.py"],
    "training": ["tests/algorithms/test_advantages.py", "tests/sampling/test_shaping.py"],
}
SLOW_FIXTURES = {"tiny"}

OPERATORS: dict[type, list[type]] = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}
OTHER_NAME = {"min": "max", "max": "min", "any": "all", "all": "any", "maximum": "minimum", "minimum": "maximum"}
OTHER_NAME |= {"sum": "mean", "nansum": "sum", "nanmean": "mean", "sub_": "add_", "mul_": "div_", "std": "var"}
DROPPED_CALLS = {"masked", "masked_fill", "clamp", "detach", "abs", "square", "sqrt", "exp", "tanh_", "whiten", "clean"}


@dataclass(frozen=True)
class Mutant:
    parent: ast.AST
    old: Any
    new: ast.AST
    function: ast.FunctionDef | None  # the outermost one whose body holds it
    statement: ast.stmt  # the innermost one

    def __str__(self) -> str:
        return (
            f"{self.old.lineno}:{self.old.col_offset}: {ast.unparse(self.old)[:100]}  ->  {ast.unparse(self.new)[:100]}"
        )


def changed(node: ast.AST, **fields: Any) -> ast.AST:
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin


def variants(node: ast.AST) -> Iterator[ast.AST]:
    """Each small mistake that could stand in this node's place."""
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op):
            yield from (changed(node, op=other()) for other in OPERATORS.get(type(op), ()))
        case ast.Compare(ops=[op, *rest]):
            yield from (changed(node, ops=[other(), *rest]) for other in OPERATORS[type(op)])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield ast.Constant(value + 1 if isinstance(value, int) or not value else value / 2)
        case ast.Raise():
            yield ast.Pass()
        case ast.Expr(value=ast.Call()) if "super()" not in ast.unparse(node):
            yield ast.Pass()
        case ast.Call(func=ast.Name(id=name), args=[first, *_]):
            if name in DROPPED_CALLS:
                yield first
            if name == "masked_mean":
                yield ast.Call(ast.Attribute(first, "mean", ast.Load()), [], [])
            if name in OTHER_NAME:
                yield changed(node, func=ast.Name(OTHER_NAME[name], ast.Load()))
        case ast.Call(func=ast.Attribute(value=owner, attr=name)):
            if name in DROPPED_CALLS:
                yield owner
            if name in OTHER_NAME:
                yield changed(node, func=ast.Attribute(owner, OTHER_NAME[name], ast.Load()))


def mutants(parent: ast.AST, function: ast.FunctionDef | None = None, outer: Any = None) -> Iterator[Mutant]:
    for field, value in ast.iter_fields(parent):
        if field in ("annotation", "returns", "decorator_list"):
            continue
        owner = function or (parent if isinstance(parent, ast.FunctionDef) and field == "body" else None)
        for node in value if isinstance(value, list) else [value]:
            if isinstance(node, ast.AST) and not isinstance(node, ast.Assert | ast.JoinedStr):
                statement = node if isinstance(node, ast.stmt) else outer
                yield from (Mutant(parent, node, new, owner, statement) for new in variants(node))
                if field == "test" and not isinstance(node, ast.Compare | ast.UnaryOp):
                    yield Mutant(parent, node, ast.UnaryOp(ast.Not(), node), owner, statement)
                yield from mutants(node, owner, statement)


class Target:
    """A loaded module. Only a fork may change it."""

    def __init__(self, module: ModuleType) -> None:
        self.module, self.file = module, str(module.__file__)
        self.tree = ast.parse(Path(self.file).read_text(encoding="utf-8"))
        self.functions = [
            f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename == self.file
        ]

    def label(self, mutant: Mutant) -> str:
        return f"{Path(self.file).relative_to(ROOT / 'lit_rlhf')}:{mutant}"

    def apply(self, mutant: Mutant) -> None:
        for field, value in ast.iter_fields(mutant.parent):
            if value is mutant.old:
                setattr(mutant.parent, field, mutant.new)
            elif isinstance(value, list):
                value[:] = [mutant.new if node is mutant.old else node for node in value]
        if mutant.function is None:
            self.run_again()
            return
        # New code in the old function reaches all who hold it, in a table or a subclass too.
        place = place_of(mutant.function)
        code = next(each for each in nested(self.compiled(self.tree)) if (each.co_name, each.co_firstlineno) == place)
        for function in self.functions:
            if (function.__code__.co_name, function.__code__.co_firstlineno) == place:
                function.__code__ = code

    def run_again(self) -> None:
        """For a constant or a default. Classes and functions keep their identity, on which other modules rely."""
        names = vars(self.module)
        before = {name: value for name, value in names.items() if not name.startswith("__")}
        futures = [line for line in self.tree.body if isinstance(line, ast.ImportFrom) and line.module == "__future__"]
        for statement in self.tree.body:
            exec(self.compiled(ast.Module([*futures, statement], [])), names)
            if isinstance(statement, ast.ClassDef | ast.FunctionDef):
                take_defaults(before[statement.name], names[statement.name])
                names[statement.name] = before[statement.name]
        for other in [module for name, module in sys.modules.items() if name.startswith(("lit_rlhf", "tests"))]:
            for name in before.keys() & vars(other).keys():
                if vars(other)[name] is before[name]:
                    setattr(other, name, getattr(self.module, name))

    def compiled(self, tree: ast.Module) -> CodeType:
        return compile(ast.fix_missing_locations(tree), self.file, "exec")


def take_defaults(old: Any, new: Any) -> None:
    old, new = (inspect.unwrap(each) for each in (old, new))
    if isinstance(old, FunctionType):
        old.__defaults__, old.__kwdefaults__ = new.__defaults__, new.__kwdefaults__
    elif isinstance(old, type):
        for name, value in vars(new).items():
            if isinstance(value, FunctionType | classmethod | staticmethod):
                take_defaults(vars(old)[name], value)
            elif isinstance(value, int | float | tuple | dict) and not name.startswith("__"):
                setattr(old, name, value)


def give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    pytest.exit(reason, returncode=1)


def place_of(function: ast.FunctionDef) -> tuple[str, int]:
    return function.name, min(node.lineno for node in (function, *function.decorator_list))


def nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


class Mutating:
    """A pytest plugin that takes over the loop over the tests."""

    def __init__(
        self, paths: dict[ModuleType, tuple[str, ...]], slow_fixtures: set[str], is_wanted: Callable[[str], bool]
    ) -> None:
        self.paths, self.slow_fixtures, self.is_wanted = paths, slow_fixtures, is_wanted
        self.seconds: dict[Any, float] = {}
        self.reached: dict[str, dict[int, set[Any]]] = {str(module.__file__): defaultdict(set) for module in paths}
        self.is_fork = False

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            give_up("The tests cannot be collected.")
        for test in session.items:
            if self.slow_fixtures.isdisjoint(test.fixturenames):
                self.trace(test)
        gc.unfreeze()  # the tests freeze the heap, which would hide a module's functions from its Target
        targets = [Target(module) for module in self.paths]
        gc.freeze()  # or a fork's first collection would copy every page
        for target in targets:
            self.mutate(target)
        return True

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
            if self.is_fork:
                os._exit(1)
            give_up(f"{item.nodeid} fails without a mutant: {call.excinfo.exconly()}")

    def trace(self, test: pytest.Item) -> None:
        """Note which lines it runs, as it can notice a change in no other."""

        def note(frame: FrameType, *_: Any) -> Any:
            if (lines := self.reached.get(frame.f_code.co_filename)) is None:
                return None
            lines[frame.f_lineno].add(test)
            return note

        start = time.process_time()
        parameters = getattr(getattr(test, "callspec", None), "params", {})
        # One with a state, such as a condition, must reach the forks fresh.
        unused = {name: copy.deepcopy(each) for name, each in parameters.items() if not inspect.ismodule(each)}
        sys.settrace(note)
        test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
        sys.settrace(None)
        parameters.update(unused)
        self.seconds[test] = time.process_time() - start

    def users(self, target: Target) -> list[Any]:
        return sorted(set().union(*self.reached[target.file].values()), key=self.seconds.get)

    def tests_for(self, target: Target, mutant: Mutant) -> list[Any]:
        """Those that might notice it, the likeliest first. A constant or a default may matter anywhere."""
        if mutant.function:
            lines = range(mutant.statement.lineno, mutant.statement.end_lineno + 1)
            tests = {test for line in lines for test in self.reached[target.file].get(line, ())}
        else:
            tests = {test for test in self.seconds if test.nodeid.startswith(self.paths[target.module])}
        namesake, users = f"test_{Path(target.file).name}", set(self.users(target))
        return sorted(tests, key=lambda test: (test.path.name != namesake, test not in users, self.seconds[test]))

    def mutate(self, target: Target) -> None:
        made = [mutant for mutant in mutants(target.tree) if self.is_wanted(target.label(mutant))]
        if not all(mutant.function for mutant in made) and not self.survives(target, None, self.users(target)):
            give_up(f"Its tests fail when {target.module.__name__} is only run again, so no verdict would count.")
        left = 0
        for mutant in made:
            tests = self.tests_for(target, mutant)
            if not tests or self.survives(target, mutant, tests):
                left += 1
                print(f"  {target.label(mutant)}{'' if tests else '  (no test runs it)'}", flush=True)
        print(f"{target.module.__name__}: {len(made)} mutants, {len(made) - left} killed, {left} survive", flush=True)

    def survives(self, target: Target, mutant: Mutant | None, tests: list[Any]) -> bool:
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        try:
            self.is_fork = True
            signal.setitimer(signal.ITIMER_PROF, 2 + 3 * sum(map(self.seconds.get, tests)))  # ends an endless loop
            if mutant is None:
                target.run_again()
            else:
                target.apply(mutant)
            for test in tests:
                test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            os._exit(0)
        finally:
            os._exit(1)


def modules_in(name: str) -> list[ModuleType]:
    module = importlib.import_module(f"lit_rlhf.{name.removeprefix('lit_rlhf.')}")
    inner = pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}.")
    return [importlib.import_module(each.name) for each in inner if not each.ispkg] or [module]


def tests_of(module: ModuleType) -> tuple[str, ...]:
    package = module.__name__.split(".")[1]
    own = f"tests/{package}" if (ROOT / "tests" / package).is_dir() else f"tests/test_{package}.py"
    return own, *MORE_TESTS.get(package, ())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MATHS, help="by default, the maths of an update")
    parser.add_argument("--tests", nargs="+", help="run all tests in these files, slow ones too, and no others")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="try about one mutant in N")
    parser.add_argument("--again", type=Path, metavar="FILE", help="try only the survivors in this earlier output")
    arguments = parser.parse_args()
    survivors = arguments.again and arguments.again.read_text(encoding="utf-8")

    def is_wanted(label: str) -> bool:
        return zlib.crc32(label.encode()) % arguments.sample == 0 and (survivors is None or label in survivors)

    os.chdir(ROOT)
    modules = [module for name in arguments.names for module in modules_in(name)]
    paths = {module: tuple(map(os.path.relpath, arguments.tests or tests_of(module))) for module in modules}
    quiet = ["-p", "no:terminal", "-p", "no:cacheprovider", "-o", "addopts=", "--capture=no", "--assert=plain"]
    quiet += ["-o", "tmp_path_retention_policy=failed"]  # or each new folder is slower to number than the last
    plugin = Mutating(paths, set() if arguments.tests else SLOW_FIXTURES, is_wanted)
    return pytest.main([*sorted(set().union(*paths.values())), "--import-mode=importlib", *quiet], plugins=[plugin])


if __name__ == "__main__":
    sys.exit(main())
