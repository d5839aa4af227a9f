from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lit_rlhf import UsageError
from lit_rlhf.rewards import MathReward
from lit_rlhf.rollout import Prompt, Sample
from tests.tiny import ROOT

# Each line: a ground truth, then answers that are equal to it (=) and that are not (!), parted by two spaces.
FORMS = (ROOT / "tests/data/math_forms.txt").read_text(encoding="utf-8")
CASES = [
    (truth, answer[2:], answer[0] == "=")
    for truth, *answers in (line.split("  ") for line in FORMS.strip().splitlines())
    for answer in [f"= {truth}", *answers]
]


@pytest.fixture(scope="module")
def reward():
    reward = MathReward(timeout=60, workers=1)
    yield reward
    reward.close()


def grade(reward, response, truth):
    return reward([Sample(Prompt("q", truth), response)])[0]


def test_equal_forms_are_right_and_near_misses_wrong(reward):
    verdicts = reward([Sample(Prompt("q", truth), f"So $\\boxed{{{answer}}}$.") for truth, answer, _ in CASES])

    misjudged = [
        case for case, v in zip(CASES, verdicts, strict=True) if v.outcome != ("right" if case[2] else "wrong")
    ]
    assert not misjudged, "\n".join(map(str, misjudged))


@pytest.mark.parametrize(
    ("response", "truth", "outcome"),
    [
        (r"\fbox{3/4}", r"\frac{3}{4}", "right"),
        (r"\framebox{204}", 204, "right"),
        (r"It is $\boxed 9$.", "9", "right"),
        (r"\boxed{\frac{3}{4}", r"\frac{3}{4}", "unparsed"),
        (r"\boxed{3} or rather \boxed{\frac{3", "3", "unparsed"),
        (r"\boxed{3}. No, \boxed{4}", "3", "wrong"),
        (r"\boxed{3}, as it had to be in \boxed{}", "3", "right"),
        (r"$\boxed{\{1,2\}}$", "2,1", "right"),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$", "1,2", "right"),
        (r"<think>\boxed{3}</think> I cannot say.", "3", "unparsed"),
        (r"<think>Perhaps \boxed{3}", "3", "unparsed"),
        ("Sum them.\nAnswer: 34", "34", "right"),
        ("Final Answer: **73**", "73", "right"),
        (r"The final answer is $\frac{1}{2}$. I hope it is correct.", "0.5", "right"),
        ("The answer is:\n\\[\nx^2\n\\]", "x^2", "right"),
        ("The answer is not $4$.", "4", "wrong"),
        ("<answer> 7 </answer>", "7", "right"),
        (r"$\frac12$", "0.5", "right"),
        ("It may well be 4, or it may not", "4", "unparsed"),
        ("Final Answer: The largest $n$ is 34.", "34", "right"),
        ("So $m = 100$. Then we have $m + n = 104$.", "104", "right"),
        ("Then it is $3$ or $4$.", "4", "unparsed"),
        ("Then it is $4$ by a rule that I forget.", "4", "unparsed"),
        (r"\boxed{2, 1}", r"They are $\boxed{1}$ and $\boxed{2}$.", "right"),
        ("Add them up.\n\n# Answer\n\n\\frac{1}{2}", "0.5", "right"),
        ("Answer: 73\n\n#### Check\nIt holds.", "73", "right"),
        ("The answer is 73. I am sure that the answer is correct.", "73", "right"),
        ("The answer is valid.", "\\text{valid}", "right"),
        ("The answer is $73$, since $x = 2$.", "73", "right"),
        ("The answer is $73$, since $x = 2$.", "2", "wrong"),
        ("So the chance that she wins is 2/3.", r"\frac23", "right"),
        (r"\boxed{18}", "She makes 9 * 2 = 18.\n#### 18", "right"),
        ("", "0", "unparsed"),
        (r"\boxed{4}", r"Add them to get $\boxed{4}$.", "right"),
        (r"\boxed{4}", ["5", "4"], "right"),
        (r"\boxed{0.00001}", 1e-05, "right"),
    ],
)
def test_the_final_answer_is_found(reward, response, truth, outcome):
    assert grade(reward, response, truth).outcome == outcome


def test_a_response_that_was_cut_off_needs_a_marked_answer(reward):
    samples = [Sample(Prompt("q", "4"), text, truncated=True) for text in ("Then we have $4$", r"\boxed{4}, since")]
    assert [verdict.outcome for verdict in reward(samples)] == ["unparsed", "right"]


def test_a_number_too_long_for_python_is_just_wrong(reward):
    assert [verdict.outcome for verdict in reward([Sample(Prompt("q", "4"), r"\boxed " + "9" * 5000)])] == ["wrong"]


def test_an_endless_expression_costs_its_time_limit_from_any_thread():
    reward = MathReward(timeout=1, workers=1)
    answers = ["9^{9^{9^{9}}}", r"\sqrt{4}", r"\frac{\sqrt{16}}{2}", "1+1"]
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as thread:
        verdicts = thread.submit(reward, [Sample(Prompt("q", "2"), f"\\boxed{{{a}}}") for a in answers]).result()

    assert [(verdict.score, verdict.outcome) for verdict in verdicts] == [(0, "timeout"), *[(1, "right")] * 3]
    assert len(set(psutil.Process().children(recursive=True)) - before) == 2  # the supervisor and one idle worker
    reward.close()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_few_rows_without_ground_truth_go_unscored(reward):
    prompts = [Prompt("q", "1"), Prompt("q", origin="a.jsonl, line 2")]
    with pytest.warns(UserWarning, match="line 2 has no ground truth"):
        reward.check(prompts)
    assert [verdict.score for verdict in reward([Sample(prompt, r"\boxed{1}") for prompt in prompts])] == [1, None]
    with pytest.raises(UsageError, match="line 2 has no ground truth"):
        reward.check(prompts[1:])
