import pytest

from lit_rlhf import UsageError
from lit_rlhf.history.reading import read_history
from lit_rlhf.history.responses import select_responses
from lit_rlhf.history.run import read_run
from lit_rlhf.logs import formats
from tests.tiny import write_jsonl

EXPECTED = [(1, {"kl/ref": 0.5}), (2, {"kl/ref": -0.001, "val/score": 3})]


@pytest.mark.parametrize(
    "content",
    [
        b"step,kl/ref,val/score\n1,0.5,\n2,-1e-3,3\n",
        "My run\r\n\r\nStep;KL/ref;val/score\r\n1;0,5;\r\n;;\r\n2;-0,001;3\r\n".encode("utf-16"),
        b'\xef\xbb\xbf"_step", "kl/ref", "val/score"\n2, -0.001,\n1, 0.5,\n2, , 3',
    ],
    ids=["clean", "spreadsheet", "a_row_for_each_logging"],
)
def test_csv_files_as_people_save_them(tmp_path, content):
    (tmp_path / "metrics.csv").write_bytes(content)
    assert read_history(tmp_path) == EXPECTED


@pytest.mark.parametrize("rows", ['step,kl\n500,1\n"1,000",2', "step\tkl\n500\t1\n1,000\t2", "step;kl\n500;1\n1.000;2"])
def test_a_step_may_have_its_thousands_marked(tmp_path, rows):
    (tmp_path / "log.csv").write_text(rows)
    assert read_history(tmp_path / "log.csv") == [(500, {"kl": 1}), (1000, {"kl": 2})]


def test_a_windows_encoding_is_guessed_aloud_or_named(tmp_path):
    (tmp_path / "log.csv").write_bytes("step;Größe\n1;0,5\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="line 1 is not UTF-8, so the file is read as cp"):
        assert list(read_history(tmp_path / "log.csv")[0][1].values()) == [0.5]
    assert read_history(tmp_path / "log.csv", encoding="cp1252") == [(1, {"Größe": 0.5})]


def test_a_verl_console_log(tmp_path):
    (tmp_path / "log").write_text(
        "Training Progress: 1/435\n"
        "\x1b[36m(main_task pid=7)\x1b[0m step:1 - critic/kl:0.002 - actor/ppo_kl:-0.000 - critic/score/mean:0.25\n"
        "(TaskRunner pid=7) step:2 - actor/reward_kl_penalty:np.float64(1e-02) - actor/grad_norm:nan"
        " - val-core/a/reward/mean@1:0.5 - val-core/b/acc/mean@4:0.7 - val-aux/b/acc/std@4:9\n"
    )
    (_, first), (_, second) = read_history(tmp_path / "log")

    assert (first["kl/ref"], first["kl/step"], first["reward/score"]) == (0.002, 0, 0.25)
    assert (second["kl/ref"], second["val/score"], str(second["actor/grad_norm"])) == (0.01, 0.6, "nan")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Some words.\n", "holds no rows of metrics"),
        ("step,kl\n", "holds no rows"),
        ("step,kl\n1,0.1\n2,high\n", "line 3, column 'kl': 'high' is not a number"),
        ("step,kl\n1,0,1\n", "line 2 has 3 cells"),
        ("step,kl\ntotal,0.1\n", "line 2 has no whole number"),
        ("step,kl\n-1,0.1\n", "line 2 has no whole number"),
        ("step,kl\n1e300,0.1\n", "line 2 has no whole number"),
        ("step,kl,kl\n1,0.1,0.2\n", "two columns named 'kl'"),
        ('step,kl,note\n1,0.1,"oops\n2,0.2,\n', "line 2 has a quote that does not close"),
        ("step;kl\n1,000;0,1\n2,000;0,2\n", "the step 1,000 may be 1 or a thousand"),
        ("step\tkl\tlength\n1\t0.1\t1,234\n", "column 'length': 1,234 may have a decimal comma"),
        ("step\tlength\n1\t980\n2\t1,024\n", "1,024 may have a decimal comma"),
        ("step;kl;length\n1;0,5;1.024\n", "1.024 may have a decimal point"),
        ("step,kl\n1.000,1\n1.500,1\n", "line 3 has no whole number"),
    ],
)
def test_a_bad_file_is_named_with_its_place(tmp_path, content, message):
    (tmp_path / "metrics.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        read_history(tmp_path)


def test_an_oversized_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_MIB", 1)
    (tmp_path / "metrics.csv").write_text("step,kl\n" + "1,0.1\n" * 200_000)
    with pytest.raises(UsageError, match=r"metrics\.csv is too long.*1 MiB"):
        read_history(tmp_path)


@pytest.mark.parametrize("status", ['"running", "pid": "x"', '"running", "pid": -1', '"finished", "planned": "x"', "3"])
def test_damage_beside_the_metrics_is_passed_over(tmp_path, status):
    (tmp_path / "metrics.csv").write_text("step,kl\n1,0.1\n")
    (tmp_path / "status.json").write_text(f'{{"state": {status}}}')
    (tmp_path / "config.yaml").write_text("[" * 200_000)
    (tmp_path / "events.jsonl").write_text("[" * 5000 + '\n{"step": 1, "action": "warn"}\n')
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/step_000001.jsonl").write_text(f'{{"step": 1, "response": "a", "score": {10**400}}}\n')
    run = read_run(tmp_path)

    assert (run.status, run.options, [event.action for event in run.events]) == (None, {}, ["warn"])
    assert [(each.text, each.score) for each in select_responses(tmp_path).first] == [("a", None)]


def test_an_events_numbers_come_from_its_fields_or_in_an_older_file_from_its_reason(tmp_path):
    back, hold = "so go back to the weights of step 3", "so hold kl/ref at 1.5e-05."
    records = [
        {"action": "rollback", "reason": back},
        {"action": "rollback", "reason": back, "restored_step": 0},
        {"action": "warn", "reason": back, "restored_step": "x"},
        {"action": "adjust", "reason": hold},
        {"action": "adjust", "reason": "other words", "kl_target": 0.25},
    ]
    write_jsonl(tmp_path / "events.jsonl", [{"step": 5} | record for record in records])
    (tmp_path / "metrics.csv").write_text("step,reward/score\n5,1\n")

    numbers = [(event.restored_step, event.kl_target) for event in read_run(tmp_path).events]
    assert numbers == [(3, None), (0, None), (None, None), (None, 1.5e-5), (None, 0.25)]
