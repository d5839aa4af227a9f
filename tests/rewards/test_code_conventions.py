"""What the public sets of programming problems take for granted."""

import pytest

from lit_rlhf import UsageError
from lit_rlhf.errors import UsageWarning
from lit_rlhf.rewards import CodeReward
from lit_rlhf.rollout import Prompt, Sample
from tests.rewards.test_code import require_bubblewrap

HELPER = "import math\n\n\ndef is_square(n):\n    return math.isqrt(n) ** 2 == n\n\n\n"
HEAD = 'def squares(numbers: List[int]) -> List[int]:\n    """Keep the squares."""\n'
BODY = "    kept = [n for n in numbers if is_square(n)]\n    return kept\n"
COLUMNS = {"entry_point": "squares", "test": "def check(f):\n    assert f([3, 4]) == [4] and is_square(9)"}
PROMPTS = {
    "bare": Prompt(HELPER + HEAD, None, COLUMNS),
    "behind an instruction": Prompt(f"Complete this.\n\n{HELPER}{HEAD}", None, COLUMNS),
    "in a chat's block": Prompt(
        [{"role": "user", "content": f"Do:\n```python\n{HELPER}{HEAD}```\nGo."}], None, COLUMNS
    ),
    "in a column": Prompt("Keep the squares.", None, COLUMNS | {"code_prompt": HELPER + HEAD.partition("\n")[0]}),
}


def fenced(code):
    return f"Sure:\n```python\n{code}```\nDone."


def scores(prompt, *responses, **options):
    require_bubblewrap()
    reward = CodeReward(timeout=60, **options)
    return [verdict.score for verdict in reward([Sample(prompt, response) for response in responses])]


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
def test_a_program_passes_whole_as_the_function_and_as_its_body(prompt):
    right = [fenced(HELPER + HEAD + BODY), fenced(HEAD + BODY), BODY, fenced(BODY), BODY + "```\nIt filters."]
    right.append(fenced("from __future__ import annotations\n" + HEAD + BODY))
    wrong = [each.replace(" if is_", " if not is_") for each in right] + ["I cannot.", fenced(HEAD), "pass"]
    assert scores(prompt, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_a_body_or_a_function_passes_however_it_is_wrapped():
    body = "squares = [n for n in numbers if is_square(n)]\nreturn squares\n"
    responses = [fenced(body), BODY.lstrip(), f"{BODY}```\n{fenced('squares([4])')}"]
    responses.append(fenced(HEAD + BODY) + fenced("def test():\n    pass\n"))
    assert scores(PROMPTS["bare"], *responses) == [1] * 4
    assert scores(Prompt("def inc(x): ...", "assert inc(1) == 2"), "return x + 1", "def inc(x): return x + 1") == [1, 1]


def test_a_granted_import_is_no_solution():
    responses = ["# gcd", "def other(a, b): return gcd(a, b)", "from math import gcd"]
    assert scores(Prompt("Write gcd.", "assert gcd(12, 18) == 6"), *responses) == [0, 0, 1]


def test_livecodebenchs_functional_rows():
    columns = {
        "starter_code": "class Solution:\n    def first(self, a: Unknown):",
        "metadata": '{"func_name": "first"}',
    }
    prompt = Prompt("q", [{"input": "[1, 2]", "output": "[1]", "testtype": "functional"}], columns)
    right = ["class Solution:\n def first(self, a): return a[:1]", "def first(self, a): return a[:1]"]
    assert scores(prompt, *right, "def first(a): return a[:1]", "def first(a): return a[0]") == [1, 1, 1, 0]


def test_a_prompt_that_holds_a_solution_does_not_pass_for_the_response():
    whole = HELPER + HEAD + BODY
    prompts = [Prompt(whole, None, COLUMNS), Prompt("Speed it up.", None, COLUMNS | {"prompt": whole})]
    assert [scores(prompt, "pass", fenced("x = 1\n")) for prompt in prompts] == [[0, 0]] * 2


def test_a_leetcode_solution_needs_no_imports_and_may_continue_the_starter_code():
    starter = "class Solution:\n    def commonest(self, nums: List[int]) -> Optional[int]:\n        "
    body = "return heapq.nlargest(1, (c := Counter(nums)), key=c.get)[0] + pow(2, 2, 4)\n"
    tests = {"fn_name": "commonest", "inputs": [[[5, 7, 7]]], "outputs": [7]}
    prompt = Prompt("Which is commonest?", tests, {"starter_code": starter})

    assert scores(prompt, fenced(starter + body), fenced(body), fenced(starter + "return nums[0]\n")) == [1, 1, 0]
    assert scores(prompt, fenced(starter + body), grant_imports=False) == [0]


def test_a_column_of_helpers_serves_the_solution_and_the_tests():
    columns = {
        "prompt": "import absent\nclass ListNode:\n    def __init__(self, val):\n        self.val = val\n",
        "entry_point": "Solution().head",
        "test": "def check(f):\n    assert f(ListNode(3)) == 3",
    }
    solution = "class Solution:\n    def head(self, node: ListNode):\n        return node.val\n"
    assert scores(Prompt("Its head?", None, columns), fenced(solution)) == [1]


@pytest.mark.parametrize(
    ("printed", "expected", "score"),
    [
        ("0.3333333333333333 x", "0.333333333 x", 1),
        ("3 1e-07", "3.000000 0.0", 1),
        ("3.0 0.5", "3 0.5", 1),
        ("0.3334", "0.333333333", 0),
        ("1000000008 0.5", "1000000007 0.5", 0),
        ("1000000900.0 0.5", "1000000007 0.5", 0),
        ("5.0", "5", 0),
        ("007", "7", 0),
        ("nan", "0.5", 0),
        ("0.5 0.5", "0.5", 0),
    ],
)
def test_real_numbers_have_a_tolerance_and_whole_ones_have_none(printed, expected, score):
    assert scores(Prompt("q", {"inputs": [""], "outputs": [expected]}), f"print({printed!r})") == [score]


def test_so_have_those_that_a_call_returns():
    prompt = Prompt("q", {"fn_name": "f", "inputs": [[]], "outputs": [{"a": [0.3, 10**9]}]})
    results = ["0.1 + 0.2, 10**9", "0.31, 10**9", "0.3, 10**9 + 1"]
    responses = [f"def f(): return {{'a': [{result}]}}" for result in results]

    assert scores(prompt, *responses) == [1, 0, 0]
    assert scores(prompt, *responses[:2], tolerance=0.05) == [1, 1]


def test_one_row_without_tests_gets_no_score_and_a_file_of_them_is_refused():
    require_bubblewrap()
    good, bad = Prompt("q", "assert f() == 1"), Prompt("q", {"inputs": [], "outputs": []}, origin="line 3")

    with pytest.warns(UsageWarning, match="1 of 3 prompts have no usable tests.*line 3"):
        CodeReward().check([good, good, bad])
    with pytest.raises(UsageError, match="line 3 has no tests"):
        CodeReward().check([good, bad, bad])
    assert scores(bad, "def f(): return 1") == [None]
