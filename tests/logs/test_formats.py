"""Each format gives the metrics that were written, under our names."""

import json
import math
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from torch.utils.tensorboard import SummaryWriter

from lit_rlhf import UsageError
from lit_rlhf.history.reading import read_history, read_logs
from lit_rlhf.logs.log import ReadOptions
from lit_rlhf.logs.summary import summarize_log
from tests.logs.writers import FORMATS, NAMES, TRL, made_up, named, trl_console, verl_lines

ROWS = made_up(12)
LOG = Path("log")


def column(history, name="reward/score"):
    return {step: row[name] for step, row in history if name in row}


def read(text, name="log", **options):
    Path(name).write_text(text)
    return read_logs(Path(name), ReadOptions(**options))


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_what_was_written(write):
    write(LOG, ROWS)
    for name, *_ in NAMES:
        assert column(read_history(LOG), name) == pytest.approx(column(ROWS, name), rel=1e-3)


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_file_that_breaks_off_anywhere_gives_no_wrong_value(write):
    write(LOG, ROWS)
    data = LOG.read_bytes()
    for end in range(len(data) - 900, len(data), 11):
        LOG.write_bytes(data[:end])
        for is_live in (False, True):
            history = read_logs(LOG, ReadOptions(is_live=is_live))[0].history
            assert len(history) >= 9
            for name, *_ in NAMES:
                assert all(
                    math.isclose(row[name], ROWS[step - 1][1][name], rel_tol=1e-3)
                    for step, row in history
                    if name in row
                )


@pytest.mark.parametrize("write", [each for name, each in FORMATS.items() if name != "event_file"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_log_that_windows_saved_again(write, encoding):
    write(LOG, ROWS)
    clean = read_history(LOG)
    LOG.write_bytes(LOG.read_bytes().decode().replace("\r\n", "\n").replace("\n", "\r\n").encode(encoding))
    assert read_history(LOG) == clean


def test_trls_three_logs_of_a_real_run_agree(real):
    state, *others = (read_history(real(f"ruined.{kind}")) for kind in ("json", "log", "tfevents"))
    for other in others:
        for name in ("reward/score", "kl/ref", "actor/entropy", "response/length", "reward/review"):
            assert (
                column(other, name) == pytest.approx(column(state, name), rel=1e-3) and len(column(state, name)) == 40
            )


@pytest.mark.parametrize("has_bars", [True, False])
def test_buffered_output_of_a_real_resumed_run_has_the_steps_of_its_state_file(real, has_bars):
    state, console = read_history(real("resumed.json", "out/checkpoint-150/trainer_state.json")), real("resumed.log")
    if not has_bars:  # standard output alone
        console.write_text(
            "".join(line[line.find("{") :] + "\n" for line in console.read_text().split("\n") if "{" in line)
        )
    (log,) = read_logs(console, ReadOptions())

    for name in ("reward/score", "val/score"):
        assert column(log.history, name) == pytest.approx(column(state, name), rel=1e-3)
    assert log.restarts == [(120, 93)] and "logged every 3 steps" in summarize_log(log)[0]


def test_output_with_no_steps_says_that_it_counts_rows():
    trl_console(LOG, ROWS[4::2], has_bar=False)
    (log,) = read_logs(LOG, ReadOptions())
    assert list(column(log.history)) == [1, 2, 3, 4] and "rows are counted" in " ".join(summarize_log(log))


def test_events_that_tensorboard_wrote():
    with SummaryWriter("events") as writer:
        writer.add_text("args", "{}")
        for step, row in ROWS:
            writer.add_scalar("critic/score/mean", row["reward/score"], step, new_style=step % 2)
            writer.add_scalar("actor/grad_norm", 0.0, step, new_style=step % 2, double_precision=step % 2)
    history = read_history(Path("events"))
    assert (
        column(history) == pytest.approx(column(ROWS)) and list(column(history, "actor/grad_norm").values()) == [0] * 12
    )


def test_a_run_folder_that_weights_and_biases_wrote(tmp_path):
    import wandb

    with wandb.init(mode="offline", dir=tmp_path, settings={"console": "off"}, config={"long": "x" * 100_000}) as run:
        for step, row in ROWS:
            run.log({"profiling/Time taken": 0.1})
            run.log(named(row, TRL, "train/") | {"train/global_step": 5 * step, "train/kl": math.nan})
    wandb.teardown()
    (log,) = read_logs(Path("wandb"), ReadOptions())

    assert column(log.history) == {5 * step: score for step, score in column(ROWS).items()}
    assert math.isnan(log.history[-1][1]["kl/ref"]) and log.source.is_finished and log.naming.trainer.name == "TRL"


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"_step": [0, 1], "critic/score/mean": [None, 0.5]}), LOG)
    assert column(read_history(LOG)) == {1: 0.5}


@pytest.mark.parametrize(
    "text",
    [
        '[{"step": 1, "reward": 0.5}, {"step": 2, "reward": 1}]',
        '{"step": [1, 2], "reward": [0.5, 1]}',
        '{"lr": 1}\n{"step": 1, "reward": {"mean": 0.5}}\noops\n{"step": 2.0, "reward": {"mean": "1"}}\n{"step',
        '{"iteration": 1, "metrics": {"reward": 0.5}}\n{"iteration": 2, "metrics": {"reward": 1}}',
        "INFO {'lr': 1, 'seed': 2}\nINFO {'step': 1, 'reward': tensor(0.5000)}\nINFO {'step': 2, 'reward': 1}\n",
        "wall_time,step,tag,value\n9,1,reward,0.5\n9,1,entropy,2\n9,2,reward,1\n",
        ",reward,entropy\n0,0.5,2\n1,1,2\n",
        '"Step","a - b - reward","a - b - reward__MIN"\n"1","0.5","0"\n"2","1","0"\n',
        "step,reward,entropy\n2,1,N/A\n1,0.5,2\n1,0.5,2\n",
    ],
)
def test_the_shapes_that_peoples_own_loops_write(text):
    (log,) = read(text, "log.csv")
    assert column(log.history) == {1: 0.5, 2: 1}


@pytest.mark.parametrize("rows", ['Step,Response Length\n1,"1,400.5"', "Step;Response Length\n1;1.400,5"])
def test_a_spreadsheets_header_and_thousands(rows):
    assert column(read(rows)[0].history, "response/length") == {1: 1400.5}


def test_verls_line_with_odd_names_and_a_bar_on_its_end():
    line = "step:3 - val-core/my set:v2/acc/mean@1:0.5 - critic/score/mean:0.25Training:  1%| | 1/9 [01:42]\n"
    assert read(line)[0].history[0][1].items() >= {"val/score": 0.5, "reward/score": 0.25}.items()


# Restarts, and several runs.


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_restart_replaces_the_steps_that_it_repeats(write):
    retry = made_up(10, first=7, seed=1)
    write(LOG, ROWS + retry)
    (log,) = read_logs(LOG, ReadOptions())

    assert column(log.history) == pytest.approx(column(ROWS[:6] + retry), rel=1e-3)
    assert "After step 12 the run went back to step 7" in " ".join(summarize_log(log))


def test_a_resume_that_validates_first_keeps_that_steps_training_metrics():
    validation = "step:{} - val-core/a/acc/mean@1:0.5\n".format
    text = verl_lines(ROWS[:6]) + validation(6) + verl_lines(ROWS[6:]) + validation(6) + verl_lines(made_up(8, first=7))
    assert list(column(read(text)[0].history)) == list(range(1, 9))


def test_an_evaluation_that_ends_late_is_no_restart():
    rows = [{"step": 1, "reward": 0}] * 2 + [
        {"step": 2, "reward": 1},
        {"step": 3, "reward": 1},
        {"step": 2, "eval_reward": 1},
    ]
    (log,) = read("\n".join(map(json.dumps, rows)))
    assert (list(column(log.history)), log.restarts) == ([1, 2, 3], [])


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_run_that_begins_anew_is_another_run(write):
    write(LOG, ROWS + made_up(8, seed=1))
    assert [(log.label, len(log.history)) for log in read_logs(LOG, ReadOptions())] == [("log#1", 12), ("log#2", 8)]


@pytest.mark.parametrize(
    "text", ["run,step,reward\na,1,0\nb,1,5\na,2,1\nb,2,6\n", "Step,a - reward,b - reward\n1,0,5\n2,1,6\n"]
)
def test_named_runs_are_told_apart(text):
    assert {log.name: column(log.history) for log in read(text)} == {"a": {1: 0, 2: 1}, "b": {1: 5, 2: 6}}


@pytest.mark.parametrize(
    "text",
    ["step,split,reward\n1,train,0\n1,val,5\n", '{"step": 1, "reward": 0}\n{"step": 1, "mode": "eval", "reward": 5}'],
)
def test_a_row_that_says_it_is_of_validation(text):
    metrics = read(text)[0].history[0][1]
    assert (metrics["reward/score"], metrics["val/score"]) == (0, 5)


def test_a_workbook_is_refused():
    LOG.write_bytes(b"PK\x03\x04" + bytes(99))
    with pytest.raises(UsageError, match="Save it as CSV"):
        read_history(LOG)
