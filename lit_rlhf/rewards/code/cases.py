"""Reads a prompt's tests, in the layouts of the public sets, and compares outputs."""

from __future__ import annotations

import ast
import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from lit_rlhf.errors import UsageError

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt

_TEST_COLUMNS = ("tests", "test", "test_list", "input_output")
_SETUP_COLUMNS = ("test_setup_code", "test_imports")
_SOLUTION_COLUMNS = ("canonical_solution", "reference_solution", "solutions", "solution", "code", "completion")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
# APPS and TACO hold a call's result bare or in a list of one, and know no tuple.
_CALL = """
import json, math
try:
    function = getattr(Solution(), {name!r})
except NameError:
    from solution import {name} as function
def same(got, wanted):
    if type(wanted) is float and type(got) in (int, float):
        return math.isclose(got, wanted, rel_tol={tolerance}, abs_tol={tolerance})
    if type(got) is type(wanted) is list:
        return len(got) == len(wanted) and all(map(same, got, wanted))
    if type(got) is type(wanted) is dict:
        return got.keys() == wanted.keys() and all(same(got[key], wanted[key]) for key in got)
    return got == wanted
result, expected = json.loads(json.dumps(function(*json.loads({arguments!r})))), json.loads({expected!r})
assert same(result, expected) or ({may_be_wrapped} and same([result], expected)), f"got {{result!r:.100}}"
"""


@dataclass(frozen=True)
class Pair:
    """A program's input, and what it must print."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class UnitTest:
    source: str
    entry_point: str | None = None  # what HumanEval's `check` is given


Case = Pair | UnitTest


def read_cases(prompt: Prompt, tolerance: float = 0.0) -> list[Case]:
    given = (prompt.columns.get(name) for name in _TEST_COLUMNS)
    tests = next((value for value in given if value), prompt.ground_truth)
    try:
        cases = _cases(_unpacked(tests), prompt.columns, tolerance)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise UsageError(f"{prompt.origin}: its tests cannot be used: {error}.") from error
    if not cases:
        raise UsageError(
            f"{prompt.origin} has no tests. Its ground truth, or a column tests, must be Python with assertions, "
            'or {"inputs": [...], "outputs": [...]}.'
        )
    return cases


def _unpacked(tests: Any) -> Any:
    """A list or a mapping may come as text: JSON, or Python's spelling of it, which pandas writes to CSV."""
    if not (isinstance(tests, str) and tests.lstrip().startswith(("{", "["))):
        return tests
    with suppress(ValueError):
        return json.loads(tests)
    try:
        value = ast.literal_eval(tests.strip())
    except (ValueError, SyntaxError):
        return tests  # Python that only begins with a bracket
    return json.loads(json.dumps(value))


def _cases(tests: Any, columns: Mapping[str, Any], tolerance: float) -> list[Case]:
    if isinstance(tests, Mapping) and "input" in tests:
        called = _function_name(columns) if tests.get("testtype") == "functional" else None
        tests = {"inputs": _as_list(tests["input"]), "outputs": _as_list(tests.get("output")), "fn_name": called}
    if isinstance(tests, Mapping):
        inputs, outputs, name = tests.get("inputs") or [], tests.get("outputs") or [], tests.get("fn_name")
        if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)):
            raise ValueError("inputs and outputs must be lists")
        if len(inputs) != len(outputs):
            raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
        pairs = zip(inputs, outputs, strict=True)
        return [_call(name, *pair, tolerance) if name else Pair(*map(_text, pair)) for pair in pairs]
    if isinstance(tests, list):
        return [case for each in tests for case in _cases(each, columns, tolerance)]
    return [_unit_test(tests, columns)] if isinstance(tests, str) and tests.strip() else []


def _function_name(columns: Mapping[str, Any]) -> str:
    """Where LiveCodeBench keeps it."""
    metadata = _unpacked(columns.get("metadata"))
    if not (isinstance(metadata, Mapping) and metadata.get("func_name")):
        raise ValueError("they are functional, but no column metadata gives a func_name")
    return str(metadata["func_name"])


def _unit_test(source: str, columns: Mapping[str, Any]) -> UnitTest:
    setup = [line for name in _SETUP_COLUMNS for line in _as_list(_unpacked(columns.get(name)))]
    source, entry_point = "\n".join([*setup, textwrap.dedent(source)]), columns.get("entry_point") or None
    nodes = list(ast.walk(ast.parse(source, "tests")))
    if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes) and not re.search("assert|raises", source):
        raise ValueError(f"{source!r:.60} asserts nothing")
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in nodes)
    if defines_check and not entry_point and not any(isinstance(n, ast.Name) and n.id == "check" for n in nodes):
        raise ValueError("nothing calls check(), so a column entry_point must name the function to give it")
    return UnitTest(source, entry_point)


def _call(name: str, arguments: Any, expected: Any, tolerance: float) -> UnitTest:
    if not str(name).isidentifier():
        raise ValueError(f"fn_name is {name!r:.60}")
    may_be_wrapped = not isinstance(arguments, str)
    if isinstance(arguments, str):  # LiveCodeBench has one argument a line, and the result, as JSON
        arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(str(expected))
    texts = {"arguments": json.dumps(arguments), "expected": json.dumps(expected)}
    return UnitTest(_CALL.format(name=name, tolerance=tolerance, may_be_wrapped=may_be_wrapped, **texts))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _text(lines: Any) -> str:
    return "\n".join(map(str, _as_list(lines)))


def same_output(printed: str, expected: str, tolerance: float) -> bool:
    """Line by line, whatever the spacing. Whole numbers must be equal, however large."""
    got, wanted = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    if list(map(len, got)) != list(map(len, wanted)):
        return False
    pairs = zip(chain(*got), chain(*wanted), strict=True)
    return all(one == other or _are_close(one, other, tolerance) for one, other in pairs)


def has_real_answers(cases: Sequence[Case]) -> bool:
    """Where none is, 5.0 is no right way to print 5."""
    return any(_is_real(word) for case in cases if isinstance(case, Pair) for word in case.stdout.split())


def _are_close(one: str, other: str, tolerance: float) -> bool:
    if not (tolerance and _NUMBER.fullmatch(one) and _NUMBER.fullmatch(other) and (_is_real(one) or _is_real(other))):
        return False
    share = tolerance if _is_real(other) else 0.0
    return math.isclose(float(one), float(other), rel_tol=share, abs_tol=tolerance) and math.isfinite(float(one))


def _is_real(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word)) and ("." in word or "e-" in word.lower() or "e+" in word.lower())


def reference_solution(prompt: Prompt) -> str | None:
    given = (_unpacked(prompt.columns.get(name)) for name in _SOLUTION_COLUMNS)
    solutions = (each for value in given for each in _as_list(value)[:1])
    return next((each for each in solutions if isinstance(each, str) and each.strip()), None)
