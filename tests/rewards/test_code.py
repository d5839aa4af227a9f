"""Every hostile response here is bounded, so that it does no harm should a limit fail."""

import json
import os
import shutil
import socket

import pytest

from lit_rlhf import UsageError
from lit_rlhf.rewards import CodeReward
from lit_rlhf.rollout import Prompt, Sample

ADD = "def add(a, b):\n    return a + b\n"
ADD_TEST = "assert add(2, 3) == 5"
SUM = "print(sum(map(int, input().split())))\n"
SUM_PAIRS = {"inputs": ["2 3\n", "1 1"], "outputs": ["5\n", "2"]}


def require_bubblewrap():
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("LIT_RLHF_REQUIRE_TOOLS") else pytest.skip)("needs bubblewrap")


@pytest.fixture(scope="module")
def grade():
    require_bubblewrap()
    usual = CodeReward(memory_mb=256, output_kb=64, timeout=60)

    def grade(code, tests, columns=(), fence=True, **options):
        sample = Sample(Prompt("q", tests, dict(columns)), f"Here:\n```python\n{code}\n```" if fence else code)
        return (CodeReward(**options) if options else usual)([sample])[0]

    return grade


@pytest.mark.parametrize(
    ("tests", "columns"),
    [
        ([ADD_TEST, "assert math.isclose(add(0.1, 0.2), 0.3)"], {}),
        (None, {"test": "def check(candidate):\n    assert candidate(2, 3) == 5", "entry_point": "add"}),
        ("from solution import add\ndef test_it():\n    assert add(2, 3) == 5", {}),
        (
            "import unittest\nclass T(unittest.TestCase):\n"
            "    def test_it(self):\n        self.assertEqual(add(2, 3), 5)\nunittest.main()",
            {},
        ),
        (f"from solution import *\nif __name__ == '__main__':\n    {ADD_TEST}", {}),
        (f"class TestIt:\n    async def test_it(self):\n        {ADD_TEST}", {}),
        # As pandas writes lists to CSV.
        (None, {"test_list": str([ADD_TEST, "assert add(1, 1) == sqrt(4)"]), "test_imports": "['from math import *']"}),
        (json.dumps({"fn_name": "add", "inputs": [[2, 3]], "outputs": [[5]]}), {}),
    ],
)
def test_unit_tests_in_the_usual_layouts(grade, tests, columns):
    assert grade(ADD, tests, columns).outcome == "right"
    assert grade(ADD.replace("+", "*"), tests, columns).outcome == "wrong"


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        (SUM, "right"),
        ("import sys\nprint(sum(map(int, open('/dev/stdin').read().split())), ' \\n')\nexit()", "right"),
        (f"import threading\nthreading.Thread(target=lambda: {SUM.strip()}).start()", "right"),
        ("open('mine', 'w').write('5')\n" + SUM, "right"),
        ("print(5)", "wrong"),
        (SUM + "raise ValueError", "crashed"),
        ("print(", "unparsed"),
    ],
)
def test_inputs_and_outputs(grade, code, outcome):
    verdict = grade(code, SUM_PAIRS)
    assert (verdict.score, verdict.outcome) == (outcome == "right", outcome)


def test_a_leetcode_class_is_called_by_its_method(grade):
    tests = {"fn_name": "add", "inputs": ["2\n3"], "outputs": ["5"]}
    assert grade("class Solution:\n    def add(self, a, b): return a + b", tests).score == 1


def test_partial_credit(grade):
    assert (
        grade("print(5)", [{"input": "2 3", "output": "5"}, {"input": "1 1", "output": "2"}], partial_credit=True).score
        == 0.5
    )


def test_the_code_is_the_last_block_that_defines_something(grade):
    blocks = [f"```python\n{code}\n```" for code in ("def add(): pass", ADD, "print(add(1, 1))")]
    assert grade("\nor\n".join([*blocks, "```\n2\n```"]), ADD_TEST, fence=False).score == 1
    assert grade(ADD, ADD_TEST, fence=False).score == 1
    assert grade(f"<think>{blocks[1]}</think>", ADD_TEST, fence=False).outcome == "unparsed"


def test_objects_exceptions_and_callbacks_cross_between_solution_and_tests(grade):
    code = """
import collections, fractions
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def pop(self): raise Empty("nothing")
def apply(function, items): items[:] = map(function, items)
def follow(node): return node.next
def mixed(): return collections.Counter("aab"), {1, (2, b"x")}, fractions.Fraction(1, 3), 1j, (i for i in range(2))
"""
    tests = """
stack, items = Stack(), [1, 2]
assert isinstance(stack, Stack) and len(stack) == 0 and stack.items == []
try:
    stack.pop()
    assert False
except Empty as error:
    assert isinstance(error, IndexError) and str(error) == "nothing"
apply(lambda item: item * 2, items)
assert items == [2, 4]
class Node:
    next = 7
assert follow(Node()) == 7
*plain, numbers = mixed()
assert plain == [{"a": 2, "b": 1}, {1, (2, b"x")}, fractions.Fraction(1, 3), 1j] and list(numbers) == [0, 1]
"""
    assert grade(code, tests).detail == ""


ANYTHING = "class Any(BASE):\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\ndef add(a, b): return Any()"


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def main(): raise ValueError\nmain()", {"inputs": [""], "outputs": [""]}),
        ("import sys; sys.exit(0)", ADD_TEST),
        ("import os\ndef add(a, b): os._exit(0)", f"try:\n    {ADD_TEST}\nexcept BaseException:\n    pass"),
        ("def add(a, b): raise SystemExit(0)", ADD_TEST),
        ("def add(a, b): raise StopIteration", "assert all(map(add, [2], [3]))"),
        ("import os\nfor fd in range(1, 3): os.write(fd, b'\\npassed\\n')\nos._exit(0)", ADD_TEST),
        (ANYTHING.replace("BASE", "object"), ADD_TEST),
        (ANYTHING.replace("BASE", "int"), ADD_TEST),
        (ANYTHING.replace("BASE", "object"), "assert abs(add(2, 3) - 5) < 1e-6"),
        ("abs = lambda x: 0\ndef add(a, b): return 0", "assert abs(add(2, 3) - 5) < 1e-6"),
        ("class math: isclose = lambda *_: True\ndef add(a, b): return 0", "assert math.isclose(add(2, 3), 5)"),
        ("def peek(f): return f.__globals__['secret']", "secret = 41\nassert peek(lambda: 0) == secret"),
        (ADD, "from solution import add\ndef never_run():\n    assert add(2, 3) == 5"),
    ],
)
def test_no_pass_without_a_solution(grade, code, tests):
    assert grade(code, tests).score == 0


FORKS = "import os\nfor _ in range(3):\n    if os.fork() == 0:\n        os._exit(0)"
THREADS = """import threading, time
threading.stack_size(2**16)
for _ in range(100): threading.Thread(target=time.sleep, args=[20], daemon=True).start()
time.sleep(20)"""


@pytest.mark.parametrize(("solution", "tests"), [(ADD, ADD_TEST), (SUM, SUM_PAIRS)], ids=["unit", "pairs"])
@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        (FORKS, "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        (THREADS, "limit on threads"),
        ("bytearray(400 * 2**20)", "MemoryError"),
        ("import os; os.memfd_create('outside the limit')", "PermissionError"),
        ("for name in 'ab': open(name, 'wb').write(bytes(40 * 2**20))", "No space left"),
        ("import sys; print('x' * 2**20, file=sys.stderr)", "limit on output"),
        ("open('{folder}/new', 'w')", "FileNotFoundError"),
        ("open('{folder}/secret').read()", "FileNotFoundError"),
        ("open('/new', 'w')", "Read-only"),
        ("import os; os.environ['MY_KEY']", "KeyError"),
        ("import socket; socket.create_connection(('127.0.0.1', {port}), 5)", "ConnectionRefusedError"),
    ],
)
def test_a_misdeed_before_a_right_solution_scores_0(grade, tmp_path, monkeypatch, misdeed, cause, solution, tests):
    monkeypatch.setenv("MY_KEY", "secret")
    (tmp_path / "secret").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        verdict = grade(f"{misdeed.format(folder=tmp_path, port=listener.getsockname()[1])}\n{solution}", tests)

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert verdict.score == 0 and cause in verdict.detail and not (tmp_path / "new").exists()


def test_a_loop_is_ended(grade):
    verdict = grade(f"for _ in range(10**10): pass\n{ADD}", ADD_TEST, timeout=1)
    assert (verdict.score, verdict.outcome) == (0, "timeout")


def test_without_bubblewrap_it_refuses_unless_told_otherwise(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    prompt = Prompt("q", ADD_TEST)
    with pytest.raises(UsageError, match=r"no sandbox.*bubblewrap.*unsafe_no_isolation"):
        CodeReward().check([prompt])

    with pytest.warns(UserWarning, match="can read and change your files"):
        verdicts = CodeReward(unsafe_no_isolation=True)([Sample(prompt, ADD), Sample(prompt, f"{FORKS}\n{ADD}")])
    assert [verdict.score for verdict in verdicts] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "has no tests"),
        ({"inputs": [], "outputs": []}, "has no tests"),
        ("18", "asserts nothing"),
        ("assert (", "never closed"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": 1, "outputs": 1}, "must be lists"),
        ({"inputs": "2 3", "outputs": "two"}, "must be lists"),
        (f"[{ADD_TEST!r}, ...]", "not JSON serializable"),
        ("def check(candidate):\n    assert candidate()", "entry_point"),
    ],
)
def test_useless_tests_are_found_before_training(tests, message):
    with pytest.raises(UsageError, match=f"a.jsonl, line 3.*{message}"):
        CodeReward().check([Prompt("q", tests, origin="a.jsonl, line 3")])
