"""`lit-rlhf watch`. Its sleep is replaced by what the trainer does meanwhile, so no test depends on the clock."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from lit_rlhf.callbacks import recommended
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.cli import watch as watch_command
from lit_rlhf.events import Event
from lit_rlhf.history.alarms import StandardAlarms
from lit_rlhf.history.run import Run, read_run
from lit_rlhf.history.status import Status
from lit_rlhf.history.watching import Watcher
from tests.logs.writers import FORMATS, made_up, trl_state, verl_console, verl_lines
from tests.report.made_up import history, write_run
from tests.tiny import ROOT

LOG = Path("train.log")
COLLAPSED, HEALTHY = made_up(70, collapse_at=46), made_up(70, seed=1)
ALARM_STEP = 47


@pytest.fixture
def watch(command, monkeypatch):
    """Each of `doings` happens between two looks. After the last, the user presses Ctrl-C."""

    def run(*arguments, doings=()):
        left = iter(doings)

        def sleep(_):
            if (doing := next(left, None)) is None:
                raise KeyboardInterrupt
            doing()

        monkeypatch.setattr(watch_command, "time", SimpleNamespace(sleep=sleep, process_time=time.process_time))
        status, out, err = command("watch", *arguments)
        return status, [(event["step"], event["action"]) for event in map(json.loads, out.splitlines())], err

    return run


def append(data):
    def write():
        with LOG.open("ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)

    return write


def assert_agrees_with_the_callbacks(run):
    watched = []
    for event in Watcher(lambda run: StandardAlarms(run.task)).new_events(run):
        watched.append(event)
        if event.is_alarm:
            break
    steering = ("GradientGuard", "StepBrake", "LRBackoff", "Leash", "AddSFTLoss")
    callbacks = [each for each in recommended() if each.name not in steering]
    assert watched == list(replay(callbacks, run.history, run.last_step)), run.path
    return watched


@pytest.mark.filterwarnings("ignore::lit_rlhf.errors.UsageWarning")
def test_the_default_rules_raise_what_the_recommended_callbacks_raise():
    calm = {"actor/entropy": 1.0, "response/length": 9.0}
    made = {
        "warn": [{"reward/score": (0.8 if step < 30 else 0.2) + step % 2 / 100} | calm for step in range(60)],
        "rollback": [{"train/loss": (1.0 if step < 40 else 9.0) + step % 2 / 100} for step in range(60)],
        "stop": [{"train/loss": 1 / (step + 1), "val/loss": 1 + abs(step - 10) / 20} for step in range(60)],
    }
    for action, rows in made.items():
        events = assert_agrees_with_the_callbacks(Run(Path(action), list(enumerate(rows, 1))))
        assert [event.action for event in events] == [action]
    assert assert_agrees_with_the_callbacks(read_run(ROOT / "tests/data/sentiment-hacked.csv"))[-1].is_alarm


@pytest.mark.filterwarnings("ignore::lit_rlhf.errors.UsageWarning")
def test_they_do_on_published_runs_too(shared):
    runs = [read_run(path) for path in sorted(shared.glob("runs/public/[cn]*-0?.csv"))]
    assert sum(bool(assert_agrees_with_the_callbacks(run)) for run in runs) >= 9


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_log_that_appears_and_grows_in_odd_pieces(watch, write):
    write(whole := Path("whole"), COLLAPSED)
    data = whole.read_bytes()
    pieces = [data[at : at + 1777] for at in range(0, len(data), 1777)]
    status, events, err = watch(LOG, doings=[lambda: None, *map(append, pieces)])

    assert (status, events) == (3, [(ALARM_STEP, "rollback")]) and "does not exist yet" in err and "warning" not in err
    assert LOG.stat().st_size < 0.75 * len(data)


def test_a_healthy_run_raises_nothing_and_ends_the_watch_when_it_has_finished(watch):
    doings = [append(verl_lines(HEALTHY)), append("'Final validation metrics: None'\n")]
    assert watch(LOG, "--on_alarm", "touch ran", doings=doings)[:2] == (0, []) and not Path("ran").exists()


@pytest.mark.parametrize("rotate", [lambda: LOG.rename("train.log.1"), lambda: LOG.write_text(""), LOG.unlink])
def test_it_remembers_the_steps_of_a_file_that_was_rotated(watch, rotate):
    verl_console(LOG, COLLAPSED[:45])  # what follows is flat, and no fall without them
    assert watch(LOG, doings=[rotate, append(verl_lines(COLLAPSED[45:]))])[:2] == (3, [(ALARM_STEP, "rollback")])


def test_it_reads_what_came_just_before_a_rotation(watch):
    verl_console(LOG, COLLAPSED[:3])

    def write_and_rotate():
        append(verl_lines(COLLAPSED[3:45]))()
        LOG.rename("train.log.1")
        verl_console(LOG, COLLAPSED[45:])

    assert watch(LOG, doings=[write_and_rotate])[:2] == (3, [(ALARM_STEP, "rollback")])


def test_steps_that_a_restart_replaces_are_forgotten(watch):
    verl_console(LOG, HEALTHY)
    slow = [(step, row | {"reward/score": row["reward/score"] / 2}) for step, row in made_up(90, seed=2)]
    assert watch(LOG, doings=[append(verl_lines(slow[1:]))])[:2] == (130, [])
    assert watch(LOG, doings=[append(verl_lines(COLLAPSED[1:]))])[:2] == (3, [(ALARM_STEP, "rollback")])


def test_a_folder_whose_checkpoints_come_one_by_one(watch):
    def save(step):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        trl_state(Path(f"out/checkpoint-{step}/trainer_state.json"), COLLAPSED[:step])

    status, _, err = watch("out", doings=[lambda step=step: save(step) for step in (20, 40, 60)])
    assert status == 3 and err.count("Read trainer_state.json") == 1 and "checkpoint out/checkpoint-40" in err


def test_it_says_once_that_a_log_has_gone_silent_and_when_it_is_back(watch):
    verl_console(LOG, HEALTHY[:9])
    os.utime(LOG, (time.time() - 7200,) * 2)
    _, events, err = watch(LOG, doings=[append("Still here.\n"), append(verl_lines(HEALTHY[9:])), lambda: None])
    assert not events and err.count("silent") == 1 and "after step 9 for 2 h" in err and "again, at step 70" in err


def test_an_alarm_that_is_known_can_be_passed_over(watch):
    verl_console(LOG, [*COLLAPSED[:50], *HEALTHY[50:]])
    assert (watch(LOG)[0], watch(LOG, "--after_step=70")[0]) == (3, 130)


def test_a_preset_takes_the_place_of_the_default_rules(watch):
    verl_console(LOG, HEALTHY)
    when = "{class_path: Above, init_args: {metric: other/0, limit: -1, start: 0.5}}"
    Path("mine.yaml").write_text(f"trainer:\n  callbacks+: [{{class_path: EarlyStop, init_args: {{when: [{when}]}}}}]")
    assert "--max_steps" in watch(LOG, "-c", "mine.yaml")[2]
    assert watch(LOG, "-c", "mine.yaml", "--max_steps=100")[:2] == (3, [(51, "stop")])


def test_a_run_of_ours_has_its_own_events_passed_on_as_data(watch):
    folder = write_run(Path("run"), history())
    Status("running").write(folder)
    reason = "$(touch injected) `touch injected`; \"'\n\0"
    events = [Event(3, "Leash", "adjust", "held"), Event(9, "Rollback", "rollback", reason, restored_step=4)]
    doings = [lambda event=event: event.append_to(folder / "events.jsonl") for event in events]
    on_alarm = 'cat > event.json; echo "$LIT_RLHF_HEALTHY_STEP $LIT_RLHF_REASON" > variables; exit 5'
    status, printed, err = watch(folder, "--on_alarm", on_alarm, doings=doings)

    assert (status, printed) == (3, [(3, "adjust"), (9, "rollback")]) and "ended with status 5" in err
    assert json.loads(Path("event.json").read_text())["reason"] == reason and not Path("injected").exists()
    assert Path("variables").read_text().startswith("4 $(touch injected)")


def test_from_the_shell_it_ends_a_real_ruined_run_and_imports_no_torch(real):
    code = "import sys; from lit_rlhf.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    for arguments in (
        ["watch", real("ruined.log"), "--on_alarm", "echo $LIT_RLHF_ACTION"],
        ["report", real("ruined.tfevents")],
    ):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)
        assert done.returncode == 0 and {"torch", "lightning", "transformers"}.isdisjoint(done.stderr.split())
        assert len(done.stdout.splitlines()) == 1 and ("\nrollback\n" in done.stderr) == (arguments[0] == "watch")
