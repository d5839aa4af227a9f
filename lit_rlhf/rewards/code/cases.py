"""Reads a prompt's tests, in the layouts of the public sets, and a response's code."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lit_rlhf.errors import UsageError

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt

_TEST_COLUMNS = ("tests", "test", "test_list", "input_output")
_SETUP_COLUMNS = ("test_setup_code", "test_imports")
_FENCE = re.compile(r"^[ \t]*```[ \t]*([\w+#]*)[^\n`]*$|```(python3?|py)[ \t]*$", re.MULTILINE | re.IGNORECASE)
_PYTHON = ("", "python", "python3", "py")
# APPS and TACO hold a call's result bare or in a list of one, and know no tuple.
_CALL = """
import json
try:
    function = getattr(Solution(), {name!r})
except NameError:
    from solution import {name} as function
result, expected = json.loads(json.dumps(function(*json.loads({arguments!r})))), json.loads({expected!r})
assert result == expected or [result] == expected, f"got {{result!r:.100}}"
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


def read_cases(prompt: Prompt) -> list[Case]:
    given = (prompt.columns.get(name) for name in _TEST_COLUMNS)
    tests = next((value for value in given if value), prompt.ground_truth)
    try:
        cases = _cases(_unpacked(tests), prompt.columns)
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


def _cases(tests: Any, columns: Mapping[str, Any]) -> list[Case]:
    if isinstance(tests, Mapping) and "input" in tests:
        tests = {"inputs": _as_list(tests["input"]), "outputs": _as_list(tests.get("output"))}
    if isinstance(tests, Mapping):
        inputs, outputs, name = tests.get("inputs") or [], tests.get("outputs") or [], tests.get("fn_name")
        if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)):
            raise ValueError("inputs and outputs must be lists")
        if len(inputs) != len(outputs):
            raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
        pairs = zip(inputs, outputs, strict=True)
        return [_call(name, *pair) if name else Pair(*map(_text, pair)) for pair in pairs]
    if isinstance(tests, list):
        return [case for each in tests for case in _cases(each, columns)]
    return [_unit_test(tests, columns)] if isinstance(tests, str) and tests.strip() else []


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


def _call(name: str, arguments: Any, expected: Any) -> UnitTest:
    if not str(name).isidentifier():
        raise ValueError(f"fn_name is {name!r:.60}")
    if isinstance(arguments, str):  # LiveCodeBench has one argument a line, and the result, as JSON
        arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(str(expected))
    return UnitTest(_CALL.format(name=name, arguments=json.dumps(arguments), expected=json.dumps(expected)))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _text(lines: Any) -> str:
    return "\n".join(map(str, _as_list(lines)))


def same_output(printed: str, expected: str) -> bool:
    """Line by line, whatever the spacing."""
    lines = [[line.split() for line in text.strip().splitlines()] for text in (printed, expected)]
    return lines[0] == lines[1]


def find_code(conclusion: str, needs_definition: bool) -> str | None:
    """The last block of Python, or the whole text if it has no block. A block that only shows use does not count."""
    fences = list(_FENCE.finditer(conclusion))
    if not fences:
        return conclusion.strip("\n") if conclusion.strip() else None
    blocks = [
        (textwrap.dedent(conclusion[opening.end() : closing.start()]), (opening[1] or opening[2] or "").lower())
        for opening, closing in zip(fences[::2], fences[1::2], strict=False)
    ]
    # An unnamed block beside a named one is mostly sample output.
    python = [code for code, language in blocks if language in _PYTHON[1:]]
    python = python or [code for code, language in blocks if not language]
    telling = r"(?m)^(?:async def|def|class) " if needs_definition else r"\bprint\b|\bstdout\b"
    return next((code for code in reversed(python) if re.search(telling, code)), python[-1] if python else None)
