import io
import re
import sys
import time
from types import SimpleNamespace

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import TQDMProgressBar
from rich.console import Console

from lit_rlhf.callbacks import EarlyStop, Rollback, Warn
from lit_rlhf.conditions import Above
from lit_rlhf.engines import TorchEngine
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.run.console import Console as RunConsole
from lit_rlhf.run.progress import Progress, sparkline
from tests.tiny import PROMPTS, CrashAt, CrashError, write_jsonl

pytestmark = pytest.mark.slow

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    """Puts one in standard error's place, once the test has begun and pytest has put its own there."""
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")

    def attach():
        monkeypatch.setattr(sys, "stderr", screen := Terminal())
        return screen

    return attach


@pytest.mark.filterwarnings("ignore:.*training prompts too")
def test_a_log_gets_a_line_an_iteration_a_sentence_an_event_and_a_summary(fit, capsys):
    callbacks = [Warn("actor/entropy > 0"), EarlyStop("val/score < 2", best=None, name="Enough")]
    run = fit(
        data={"val_files": PROMPTS}, callbacks=callbacks, max_steps=5, val_check_interval=2, enable_progress_bar=True
    )
    out, err = capsys.readouterr()
    iterations = [line for line in err.splitlines() if line.startswith("iteration")]
    before, after = run.column("val/score")

    assert out == "" and "\x1b" not in err and "\r" not in err
    assert [(line.split()[1], "validation" in line) for line in iterations] == [("0/5", 1), ("1/5", 0), ("2/5", 1)]
    assert re.search(r"score \S+  KL \S+  \S+ tokens/s .* left", iterations[1])
    assert [err.count(f"{event['callback']}: {event['reason']}.\n") > 0 for event in run.events] == [True] * 3
    assert "Ended by Enough after 2 of 5 iterations" in err and "Enough ended the run; Warn warned twice" in err
    shown = re.search(r"validation +(\S+) before, (\S+) after", err).groups()
    assert tuple(map(float, shown)) == pytest.approx((before, after), abs=1e-3)
    assert f"{run.folder}/policy\n" in err and f"{run.folder}/report.html\n" in err


def test_on_a_terminal_a_sample_stays_text_and_a_crash_leaves_it_clean(fit, terminal, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", ["a [/bold] \x1b]0;title\x07 :smile: b"] * 4)
    screen = terminal()
    with pytest.raises(CrashError):
        fit(data={"train_files": prompts}, callbacks=[CrashAt(2)], enable_progress_bar=True)
    shown = screen.getvalue()

    assert "a [/bold] \\x1b]0;title\\x07 :smile: b" in shown and "\x1b]" not in shown
    assert shown.rfind(SHOW_CURSOR) > shown.rfind(HIDE_CURSOR) >= 0 and sys.stderr is screen
    assert "\x1b[J" in shown and "\x1b[2K" not in shown  # it erases no line that another process may have written
    assert shown.rstrip().endswith("report.html")


def test_one_of_lightnings_bars_takes_its_place(fit, capsys):
    fit(callbacks=[TQDMProgressBar()], max_steps=1, enable_progress_bar=True)
    out, err = capsys.readouterr()
    assert "Epoch 0" in out and "iteration 1" not in err


def test_a_rollback_renews_the_verdict_at_once(fit, monkeypatch):
    monkeypatch.setattr("lit_rlhf.run.console.DIAGNOSIS_SHARE", 1e-12)
    rollback = Rollback(when=[Above("actor/entropy", 0, patience=2)])
    run = fit(callbacks=[rollback], max_steps=3, enable_progress_bar=True)

    (console,) = [callback for callback in run.trainer.callbacks if isinstance(callback, RunConsole)]
    assert console.progress.verdict.title == "Rolled back"


def test_the_phase_follows_the_iteration(fit):
    phases = []

    class Watcher(Callback):
        def on_before_optimizer_step(self, *_):
            phases.append(Stopwatch.latest_phase)

    class WatchedEngine(TorchEngine):
        def generate(self, *arguments):
            phases.append(Stopwatch.latest_phase)
            return super().generate(*arguments)

    fit(data={"engine": WatchedEngine()}, callbacks=[Watcher()], max_steps=1)
    assert list(dict.fromkeys(phases)) == ["sampling", "updating"]


@pytest.mark.parametrize("width", [30, 80, 160])
def test_the_bar_fits_its_terminal_and_keeps_what_matters_most(width, monkeypatch):
    monkeypatch.setattr(Stopwatch, "latest_phase", "sampling")
    progress, console = Progress(), Console(file=io.StringIO(), width=width)
    progress.begin(0, 10_000)
    for step in range(1, 21):
        response = {
            "time/tokens_per_second": 25_000,
            "response/length": 500,
            "response/distinct_2": 0.5,
            "actor/entropy": 2,
        }
        progress.update(response | {"reward/score": step / 20, "kl/ref": 0.25, "time/iteration": 2})
        progress.advance(step)
    console.print(progress)
    shown = console.file.getvalue()

    assert len(shown.splitlines()) == 2 and max(map(len, shown.splitlines())) <= width
    assert width < 80 or re.search(r"sampling .* 20/10000 .* left\s+score 1.00 ▁.*█  KL 0.250  25,000 tokens/s", shown)
    assert ("length 500" in shown) == (width == 160)


def test_the_times_of_a_long_run_are_whole_at_80_columns(monkeypatch):
    progress, console, hour = Progress(), Console(file=io.StringIO(), width=80), 3600
    progress.begin(99, 101)
    later = time.monotonic() + 12 * hour
    monkeypatch.setattr("lit_rlhf.run.progress.time", SimpleNamespace(monotonic=lambda: later))
    progress.advance(100)
    console.print(progress)

    assert re.search(r" 100/101 +12 h 00 min so far, 12 h 00 min left", console.file.getvalue())


def test_a_flat_score_has_no_trend():
    assert (sparkline([0.35] * 50), sparkline([0.0, 1.0])) == ("", "▁█")
