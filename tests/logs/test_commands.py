"""report, replay and calibrate on other trainers' logs."""

import csv
import json
import os
import re
from pathlib import Path

import pytest

from lit_rlhf.callbacks import recommended
from lit_rlhf.history.restore_point import last_healthy_step
from lit_rlhf.history.run import read_run
from lit_rlhf.report.diagnosis import diagnose
from tests.logs.writers import event_file, made_up, trl_console, trl_state, verl_console, verl_file
from tests.report.made_up import history, write_run
from tests.tiny import ROOT

RECOMMENDED = ROOT / "callbacks/recommended.yaml"
COLLAPSED, HEALTHY = made_up(70, collapse_at=46), made_up(70, seed=1)
TWINS = {
    "trainer_state.json": "healthy-14",
    "verl-file-logger.jsonl": "no-learning-01",
    "wandb-export.csv": "healthy-08",
}


@pytest.fixture(autouse=True)
def quick_preset(monkeypatch):
    monkeypatch.setattr("lit_rlhf.cli.replay.read_callbacks", lambda _: recommended())


def folders(*names):
    for name in names:
        Path(name).mkdir(parents=True)


def advice(path):
    return " ".join(diagnose(read_run(Path(path))).verdict.advice)


@pytest.mark.parametrize(("original", "twin"), TWINS.items())
def test_an_original_gives_the_diagnosis_and_the_events_of_its_twin(command, shared, original, twin):
    paths = [shared / "runs/formats" / original, shared / f"runs/public/{twin}.csv"]
    verdicts = [diagnose(read_run(path)).verdict for path in paths]
    replays = [command("replay", path, "-c", RECOMMENDED) for path in paths]

    assert len({(each.title, each.summary, each.since, *each.evidence) for each in verdicts}) == 1
    assert replays[0][:2] == replays[1][:2] and replays[0][0] == 0


def test_the_last_healthy_step_of_published_collapses_is_before_half_of_the_gain_is_lost(shared):
    with (shared / "runs/public/index.csv").open() as index:
        collapses = [row for row in csv.DictReader(index) if row["label"] == "collapsed"]
    for row in collapses:
        step = int(re.search(r"last healthy step is (\d+)", advice(shared / "runs/public" / row["file"]))[1])
        assert 0.4 * int(row["last_good_step"]) <= step < int(row["half_gain_lost_step"]), row["file"]


def test_the_last_healthy_step_precedes_a_slow_fall_and_heeds_validation():
    rows = [(step, {"reward/score": min(0.8, 0.8 - 0.02 * (step - 50)) + 0.005 * (step % 2)}) for step in range(1, 76)]
    assert 48 <= last_healthy_step(rows, 75) <= 55
    for step, score in {10: 0.7, 20: 0.8, 30: 0.3}.items():
        rows[step - 1][1]["val/score"] = score
    assert last_healthy_step(rows, 75) == 20


@pytest.mark.parametrize("kind", ["json", "log", "tfevents"])
def test_a_real_ruined_run_is_diagnosed_alike_from_each_log(command, real, kind):
    real("ruined.json", "out/checkpoint-40/trainer_state.json")
    folders("out/checkpoint-2", "out/checkpoint-20")
    status, _, err = command("report", real(f"ruined.{kind}", f"out/runs/ruined.{kind}"))
    expected = diagnose(read_run(Path("out/checkpoint-40/trainer_state.json"))).verdict

    assert status == 0 and expected.tone == "bad" and f": {expected.title}. " in err and "Healthy" not in err
    assert "the checkpoint out/checkpoint-2." in err and "learning_rate=6.7e-02" in err and "--model" not in err


def test_it_says_what_it_read_in_the_terminal_and_on_the_page(command):
    verl_file(Path("a.jsonl"), COLLAPSED)
    folders(
        *(f"checkpoints/project/a/global_step_{step}" for step in (20, 40, 45)), "checkpoints/project/b/global_step_44"
    )
    status, out, err = command("report", "a.jsonl")

    assert (status, out) == (0, "a.html\n")
    for text in (err, re.sub("</?code>", "", Path("a.html").read_text())):
        assert "from verl: steps 1 to 70." in text and "critic/score/mean as reward/score" in text
        assert "a gamed reward (no val/score" in text and "actor_rollout_ref.actor.optim.lr=1.0e-06" in text
        # Step 46 is the first to score badly, and the weights of step 45 wrote its responses.
        assert "The last healthy step is 44. Go back to the checkpoint checkpoints/project/a/global_step_40." in text


def test_another_runs_checkpoint_is_not_named():
    trl_console(Path("train.log"), COLLAPSED)
    folders("other/checkpoint-40")
    trl_state(Path("other/checkpoint-40/trainer_state.json"), HEALTHY[:40])
    assert "other" not in advice("train.log")

    folders("mine/checkpoint-60")
    trl_state(Path("mine/checkpoint-60/trainer_state.json"), COLLAPSED[:60])
    assert "No checkpoint beside the log is that old: the first is of step 60" in advice("train.log")


def test_a_folder_gives_each_run_once_from_the_log_that_reaches_furthest(command):
    folders("jobs/a/checkpoint-40", "jobs/a/runs/Jan01_10-00-00_host", "jobs/b")
    trl_state(Path("jobs/a/checkpoint-40/trainer_state.json"), COLLAPSED[:40])
    event_file(Path("jobs/a/runs/Jan01_10-00-00_host/events.out.tfevents.1.host"), COLLAPSED)
    trl_console(Path("jobs/a/train.log"), COLLAPSED[:65])
    verl_console(Path("jobs/b/slurm-1.out"), HEALTHY)
    Path("jobs/b/prompts.jsonl").write_text('{"prompt": "Think step by step", "reward": 1}\n' * 9)
    os.utime("jobs/b/slurm-1.out", (0, 0))
    write_run(Path("jobs/ours"), history())
    status, out, err = command("report", "jobs")

    read = re.findall(r"^(\S+): (?:Healthy|Entropy)", err, re.MULTILINE)
    assert (status, out) == (0, "jobs/report.html\n")
    assert read == ["jobs/b/slurm-1.out", "jobs/a/runs/Jan01_10-00-00_host/events.out.tfevents.1.host", "jobs/ours"]


def test_of_several_runs_a_replay_takes_the_last_or_the_named_one(command):
    verl_console(Path("log"), COLLAPSED + HEALTHY)
    _, out, err = command("replay", "log", "-c", RECOMMENDED)
    assert out == "" and "log holds 2 runs: log#1, log#2" in err
    assert json.loads(command("replay", "log", "-c", RECOMMENDED, "--run=1")[1])["action"] == "rollback"
    assert "but the runs are: log#1, log#2" in command("report", "log", "--run=3")[2]


@pytest.mark.parametrize("arguments", [["report"], ["replay", "-c", RECOMMENDED], ["calibrate"], ["watch"]])
def test_unknown_names_are_listed_and_can_be_renamed(command, arguments):
    lines = (f"{step},{row['reward/score']},{row['actor/entropy']}\n" for step, row in COLLAPSED)
    Path("mine.csv").write_text("".join(["Update,Win Rate,h=x\n", *lines]))
    status, _, err = command(*arguments, "mine.csv")
    assert status == 2 and "It holds win rate, h=x." in err and "--rename" in err

    status, _, err = command(*arguments, "mine.csv", "--rename", "Win Rate=reward/score", "--rename=h=x=actor/entropy")
    assert status == 3 * (arguments == ["watch"]) and "win rate as reward/score; h=x as actor/entropy" in err


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ("reward", "takes THEIRS=OURS"),
        ("rewrad=val/score", "Did you mean 'reward'?"),
        ("reward=reward/scor", "'reward/score'?"),
    ],
)
def test_a_wrong_rename_is_named(command, rename, message):
    Path("log.csv").write_text("step,reward\n1,0.5\n")
    status, _, err = command("report", "log.csv", "--rename", rename)
    assert status == 2 and message in err


def test_a_rename_overrules_a_trainers_name_and_can_give_the_step(command):
    Path("log.jsonl").write_text("".join(f'{{"n": {10 * at}, "reward": 0, "acc": {at}}}\n' for at in range(1, 30)))
    err = command("report", "log.jsonl", "--rename=acc=reward/score", "--rename=n=step")[2]
    assert "steps 10 to 290, logged every 10 steps" in err and "Healthy" in err


def test_a_metrics_name_stays_text(command):
    name = "<img src=x onerror=alert(1)>`\x1b[2J{{7*7}}"
    rows = [
        {"step": step, "reward": step, "reward_std": 1, f"rewards/{name}": 1, "rewards/b": 2} for step in range(1, 9)
    ]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, _, err = command("report", "log.jsonl")
    page = Path("log.html").read_text()

    assert status == 0 and "\x1b" not in err + page and "\\x1b[2J{{7*7}}" in err
    assert "<img src=x" not in page and "&lt;img src=x" in page


def test_under_watch_a_presets_warning_advises_in_the_trainers_own_options(command):
    stuck = [(step, row | {"actor/grad_norm": 0.0, "response_length/clip_ratio": 1.0}) for step, row in made_up(20)]
    verl_console(log := Path("train.log"), stuck)
    log.write_text(f"{log.read_text()}Final validation metrics\n")
    _, out, _ = command("watch", log, "--config", RECOMMENDED)
    (reason,) = (event["reason"] for event in map(json.loads, out.splitlines()) if event["callback"] == "NoLearning")
    assert reason.endswith("Raise data.max_response_length")


@pytest.mark.parametrize(("write", "own"), [(verl_console, "a/global_step_40"), (trl_console, "b/checkpoint-40")])
def test_a_checkpoint_of_another_trainer_is_never_named(write, own):
    write(Path("train.log"), COLLAPSED)
    folders(*{"a/global_step_40", "b/checkpoint-40"} - {own})
    assert "a checkpoint from then or earlier" in advice("train.log")
    folders(own)
    assert f"`{own}`" in advice("train.log")


def test_lengths_near_the_largest_float_get_a_diagnosis(command):
    wild = [(step, row | {"response/length": 1.7e308 if step % 2 and step < 60 else 2.0}) for step, row in HEALTHY]
    verl_console(Path("train.log"), wild)
    assert command("report", "train.log")[0] == 0


@pytest.mark.parametrize("cells", [['"0,25"', '"0,125"'], ["25%", "12.5%"], ['"25 %"', '"12,5 %"']])
def test_a_spreadsheets_percentages_and_quoted_decimal_commas_are_read(cells):
    Path("log.csv").write_text("step,reward/score\n1,{}\n2,{}\n".format(*cells))
    assert read_run(Path("log.csv")).history == [(1, {"reward/score": 0.25}), (2, {"reward/score": 0.125})]


def test_a_quoted_comma_that_may_divide_thousands_is_refused(command):
    Path("log.csv").write_text('step,reward/score,response/length\n1,0.5,"1,024"\n')
    status, _, err = command("report", "log.csv")
    assert status == 2 and "1,024 may have a decimal comma, or one between thousands" in err


def test_noise_before_a_sudden_fall_is_not_taken_for_its_start():
    assert {last_healthy_step(made_up(46, collapse_at=46, seed=seed), 46) for seed in range(50)} == {44}


def test_a_log_that_was_truncated_under_its_writer_is_read_past_the_hole():
    verl_file(log := Path("train.jsonl"), HEALTHY)
    whole = read_run(log)
    log.write_bytes(bytes(5000) + log.read_bytes())
    assert read_run(log).history == whole.history and read_run(log).log.source.format == "JSON lines"
