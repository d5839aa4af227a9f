"""`lit-rlhf score`"""

import subprocess
import sys

import pytest
from transformers import AutoModelForSequenceClassification

from lit_rlhf.cli import main
from lit_rlhf.cli.reward_names import spelt_out
from tests.tiny import build_model, write_jsonl

ROWS = [{"response": response, "ground_truth": "4"} for response in ("#### 4", "The answer is 4", "#### 5", "")]
MINE = """
from lit_rlhf.rewards import Reward
print("loading")

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    print("scoring")
    return len(solution_str) / len(solution_str[:1]) + bonus

def broken(response):
    raise KeyError("typo")

class Constant(Reward):
    def __init__(self, value: float):
        super().__init__("constant")
        self.value = value

    def __call__(self, samples):
        return [self.value] * len(samples)
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)


@pytest.mark.parametrize(
    ("arguments", "scores"),
    [
        ("gsm8k", [1, 1, 0, 0]),
        ("GSM8KReward --strict true", [1, 0, 0, 0]),
        ("math", [1, 1, 0, 0]),
        ("regex --pattern #", [1, 0, 1, 0]),
        ("by_source --default GSM8KReward", [1, 1, 0, 0]),
        ("mine.py:compute_score", [6, 15, 6, None]),
        ('mine.py:compute_score --kwargs {"bonus":1}', [7, 16, 7, None]),
        ("mine.py:Constant --value 2", [2, 2, 2, 2]),
    ],
)
def test_one_line_for_each_row_in_order(score, arguments, scores):
    status, lines, errors = score(ROWS, "--reward", *arguments.split())
    assert status == 0 and [line["score"] for line in lines] == scores and "mean score" in errors


def test_a_csv_file_can_mark_a_response_as_cut_off(score, tmp_path):
    rows = [f"So we have $4$,4,{mark}\n" for mark in ("True", "TRUE", "1", "False", "")]
    (tmp_path / "a.csv").write_text("".join(["response,answer,truncated\n", *rows]))
    assert [line["score"] for line in score("a.csv", "--reward", "math")[1]] == [0, 0, 0, 1, 1]


def test_a_config_takes_a_short_name_as_the_command_does():
    assert spelt_out(["GSM8K", "Exact-Match"]) == [{"class_path": "GSM8KReward"}, {"class_path": "ExactMatchReward"}]


def test_rewards_that_need_a_model(score, tiny, tmp_path):
    rows = [{"prompt": "a", "response": "b c"}, {"prompt": "a", "response": "d"}]
    model = build_model(tmp_path / "scorer", "llama", auto_class=AutoModelForSequenceClassification, num_labels=1)

    _, lines, _ = score(rows, "--reward", "length", "--per_token", "1", "--tokenizer", tiny())
    assert [line["score"] for line in lines] == [-2, -1]
    _, lines, _ = score(rows, "--reward", "classifier", "--model", model)
    assert len({line["score"] for line in lines} - {None}) == 2


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (ROWS, "--reward gsm8", "Did you mean 'gsm8k'"),
        (ROWS, "", "Name a reward"),
        (ROWS, "--reward gsm8k --strikt true", "strikt"),
        (ROWS, "--reward regex", "pattern"),
        (ROWS, "--reward math --timeout 0", "timeout must be above 0"),
        (ROWS, "--reward length", "--tokenizer"),
        (ROWS, "--reward mine.py:broken", "raised KeyError at"),
        ([*ROWS, {"respons": "4"}], "--reward gsm8k", "line 5 has no column 'response'"),
        ([*ROWS, {"response": None}], "--reward gsm8k", "line 5: the response must be text"),
        ([*ROWS, {"response": "4"}], "--reward gsm8k", "line 5 has no ground truth"),
        ([*ROWS, {"response": "4", "prompt": ["a"]}], "--reward regex --pattern 4", "line 5: the prompt must be"),
        ("missing.jsonl", "--reward gsm8k", "does not exist"),
    ],
)
def test_a_mistake_is_named(score, rows, arguments, message):
    status, _, errors = score(rows, *arguments.split())
    assert status == 2 and message in errors.splitlines()[-1]


def test_help_lists_a_rewards_arguments(capsys):
    with pytest.raises(SystemExit):
        main(["score", "--reward", "code", "--help"])
    assert "--memory_mb" in capsys.readouterr().out


def test_it_does_without_torch(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    code = f"import sys, lit_rlhf.cli as c; c.main(['score', '--reward', 'gsm8k', {file!r}]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lit_rlhf.rewards" in modules and "torch" not in modules
