import json
import subprocess
import sys

from lit_rlhf.cli import main
from tests.tiny import PROMPTS, ROOT, write_jsonl


def test_it_prints_a_json_line_for_each_prompt_of_each_file(command, tmp_path):
    (tmp_path / "a.csv").write_text("Task;Key;Data Source\nBond?;007;spies\nHalf?;1/2;Spies.\n")
    other = write_jsonl(tmp_path / "b.jsonl", [{"task": "é\x9b2J ", "key": None, "level": float("nan")}])

    status, out, err = command(
        "prompts", tmp_path / "a.csv", other, "--prompt_column=task", "--ground_truth_column=key"
    )

    assert status == 0 and "\x9b" not in out + err
    assert list(map(json.loads, out.splitlines())) == [
        {"prompt": "Bond?", "ground_truth": "007", "data_source": "spies", "key": "007"},
        {"prompt": "Half?", "ground_truth": "1/2", "data_source": "Spies.", "key": "1/2"},
        {"prompt": "é\x9b2J ", "ground_truth": None, "key": None, "level": None},
    ]
    for remark in ("3 prompts, 2 with a ground truth", "control character", "ends with a space", "as two sources"):
        assert remark in err


def test_a_ground_truth_that_a_spreadsheet_rewrote_is_pointed_out(command, tmp_path):
    truths = ["1/2", "3.14", "2-Jan", "1.8E+01", "#DIV/0!", "01/02/2024", "–4"]
    (tmp_path / "a.csv").write_text("prompt,answer\n" + "".join(f"q,{truth}\n" for truth in truths))
    err = command("prompts", tmp_path / "a.csv")[2]
    assert "line 4 (and 3 more): the ground truth looks like" in err and "line 8: the ground truth holds" in err


def test_a_number_in_a_regional_format_is_pointed_out(command, tmp_path):
    truths = ["0.125", "1,250", "(1,2)", "1,2,3", "2.5", "1.250", "2,5", "1.234,5", "(4)", "4-"]
    (tmp_path / "a.csv").write_text("prompt;answer\n" + "".join(f"q;{truth}\n" for truth in truths))
    _, out, err = command("prompts", tmp_path / "a.csv")
    assert [json.loads(line)["ground_truth"] for line in out.splitlines()] == truths
    assert "line 7 (and 4 more): the ground truth may be a number in a regional" in err


def test_a_misspelt_option_gets_the_nearest(command):
    assert "Did you mean '--limit'?" in command("prompts", PROMPTS, "--limt=1")[2]


def test_it_needs_no_torch():
    code = (
        f"import sys, lit_rlhf.cli as c; c.main(['prompts', {PROMPTS!r}, '--limit=1']); print('torch' in sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert out == '{"prompt": "a", "ground_truth": null}\nFalse\n'


def test_delete_is_spelt_out_in_a_line_that_is_otherwise_ascii(tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a\\u007fb"}\n')
    assert main(["prompts", str(tmp_path / "p.jsonl")]) == 0
    assert '"a\\u007fb"' in capsys.readouterr().out


def test_a_replacement_character_is_pointed_out(tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "caf\\ufffd"}\n')
    assert main(["prompts", str(tmp_path / "p.jsonl")]) == 0
    assert "replacement character" in capsys.readouterr().err
