import shutil
from pathlib import Path

import pytest

from lit_rlhf import UsageError
from lit_rlhf.callbacks import Warn
from lit_rlhf.history.status import Status
from lit_rlhf.parallel.background import wait_for_writes
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.table import MetricsTable
from tests.tiny import PROMPTS, ROOT, CrashAt, CrashError, read_jsonl, read_metrics

pytestmark = pytest.mark.slow

METRICS = """reward/score reward/std kl/ref kl/step kl/engine kl/coef actor/entropy actor/pg_loss actor/clip_fraction
actor/grad_norm actor/lr critic/loss critic/grad_norm critic/explained_variance reward/flat_groups response/length
response/truncated response/distinct_2 time/iteration time/weight_sync"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_run_leaves_behind(fit):
    run = fit(data={"val_files": PROMPTS}, max_steps=3, val_check_interval=2)
    rows = read_metrics(run.folder)
    responses = read_jsonl(run.folder / "rollouts/step_000002.jsonl")

    assert [(row["step"], bool(row["val/score"])) for row in rows] == [("0", 1), ("1", 0), ("2", 1), ("3", 1)]
    assert all(row[name] for row in rows[1:] for name in METRICS.split())
    assert [list(row) for row in responses] == [["step", "prompt", "response", "truncated", "score", "share_of_a"]] * 4
    assert sum(row["score"] for row in responses) / 4 == pytest.approx(float(rows[2]["reward/score"]))
    assert len(read_jsonl(run.folder / "validation/step_000000.jsonl")) == 8
    assert run.events == []


def test_an_earlier_run_is_never_overwritten(fit):
    run = fit(checkpoint_every=1)
    before = contents(run.folder)

    for ckpt_path in (None, run.folder / "checkpoints/step_000001"):
        with pytest.raises(UsageError, match="holds an earlier run"):
            fit(folder=run.folder, ckpt_path=ckpt_path)
    assert contents(run.folder) == before


def first_release(folder, state, options="", validated=False):
    """A run of 3 iterations as the first release stored it, which has lost its checkpoints and its result."""
    shutil.copytree(ROOT / "tests/data/format_1/run", folder, ignore=shutil.ignore_patterns("checkpoints", "policy"))
    Status(state).write(folder)
    (folder / "config.yaml").write_text(options or (folder / "config.yaml").read_text())
    if validated:
        (folder / "metrics.csv").write_text("step,reward/score,val/score\n0,,0.1\n1,0.2,\n2,0.3,0.3\n3,0.3,\n")
    return folder


@pytest.mark.parametrize(
    "sign",
    [("finished",), ("interrupted",), ("running", "checkpoint_every: 2"), ("crashed", "", True)],
    ids=["finished", "stopped by a signal", "past its schedule", "past a best score"],
)
def test_a_first_releases_run_that_lost_its_checkpoints_is_refused(fit, tmp_path, sign):
    before = contents(folder := first_release(tmp_path / "run", *sign))
    with pytest.raises(UsageError, match="wrote checkpoints that are now gone"):
        fit(folder=folder, ckpt_path="last")
    assert contents(folder) == before


@pytest.mark.parametrize(
    "options", ["", "checkpoint_every: 3", "checkpoint_every: 1\ntrainer: {enable_checkpointing: false}"]
)
def test_one_that_never_wrote_any_starts_afresh(fit, tmp_path, options):
    assert fit(folder=first_release(tmp_path / "run", "running", options), ckpt_path="last").column("step") == [1, 2]


def test_todays_run_is_judged_by_its_mark_alone(fit, tmp_path):
    with pytest.raises(CrashError):
        fit(folder=tmp_path, callbacks=[CrashAt(3)], max_steps=9, config="checkpoint_every: 1")
    Status("interrupted").write(tmp_path)  # as by a second Ctrl-C
    assert fit(folder=tmp_path, ckpt_path="last", max_steps=1).column("step") == [1]


def test_two_runs_cannot_share_a_folder(fit, tmp_path):
    with RunFolder(tmp_path / "busy").claim(None, False), pytest.raises(UsageError, match="Another run is writing"):
        fit(folder=tmp_path / "busy")


def test_unnamed_runs_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = RunFolder(None), RunFolder(None)
    second.path = first.path
    with first.claim(None, False), second.claim(None, False):
        assert first.path != second.path and first.path.parent == second.path.parent == tmp_path / "runs"


def test_a_finished_run_can_be_extended_with_a_new_rate(fit):
    folder = fit(max_steps=3).folder
    run = fit(folder=folder, ckpt_path="last", max_steps=5, model={"actor_lr": 5e-4})
    assert run.column("actor/lr") == pytest.approx([1e-3] * 3 + [5e-4] * 2)


def test_the_table_takes_new_columns_and_survives_half_a_line(tmp_path):
    path = tmp_path / "metrics.csv"
    table = MetricsTable(path, keep_until=-1)
    table.write(1, {"a": 0.5})
    table.write(2, {"a": 1e-9})
    table.write(2, {"b": 3})
    table.write(3, {"a": 1})
    path.write_text(path.read_text() + "1")

    MetricsTable(path, keep_until=2).write(3, {"b": 4})
    assert path.read_text() == "step,a,b\n1,0.5,\n2,1e-09,3\n3,,4\n"


@pytest.mark.filterwarnings("ignore:.*training prompts too")
def test_a_kill_inside_any_write_leaves_whole_files_and_the_resume_makes_them_exact(fit, tmp_path, monkeypatch):
    """Each file is written aside and then renamed, so a copy from just before a rename is what a kill there leaves."""
    options = {"data": {"val_files": PROMPTS}, "max_steps": 2, "val_check_interval": 1, "checkpoint_every": 1}
    folder, killed, rename = tmp_path / "whole", [], Path.replace

    def copy_and_rename(draft, target):
        if target.suffix in (".csv", ".jsonl"):
            wait_for_writes()  # a copy, unlike a kill, takes time
            killed.append(shutil.copytree(folder, tmp_path / f"killed{len(killed)}"))
        return rename(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_rename)
        fit(folder=folder, callbacks=[Warn("actor/entropy > 0")], **options)

    def tables(run):
        return [*run.glob("*.csv"), *run.rglob("*.jsonl")]

    def records(run):
        texts = {str(path.relative_to(run)): path.read_text() for path in run.rglob("*.jsonl")}
        return read_metrics(run, without_times=True), texts, list(run.rglob("*.partial"))

    assert len(killed) > 8
    assert all(path.read_text()[-1:] in "\n" for copy in killed for path in tables(copy))
    for copy in (killed[3], *killed[-3:]):  # before the first checkpoint, and in each write after it
        fit(folder=copy, ckpt_path="last", callbacks=[Warn("actor/entropy > 0")], **options)
        assert records(copy) == records(folder)


@pytest.mark.parametrize(
    ("content", "kept", "is_damaged"),
    [
        (b"\xef\xbb\xbfstep,a\r\n1,0.5\r\n\r\n2,0.6\r\n", "1,0.5\n2,0.6\n", False),
        (b"step,a\n1,0.5\n\0\0\xff\n2,0.6\n", "1,0.5\n2,0.6\n", True),
        (b'step,a\n1,"0.5,\n2,0.6\n', "2,0.6\n", True),
        (b"step,a\n1,0.5,7\ntotal,1\n2,high\n", "", True),
        (b"step;a\n1;0,5\n", "", True),
    ],
)
def test_the_table_goes_on_over_damage_and_keeps_a_copy(tmp_path, recwarn, content, kept, is_damaged):
    path = tmp_path / "metrics.csv"
    path.write_bytes(content)
    MetricsTable(path, keep_until=2).write(3, {"a": 1})

    assert path.read_text() == f"step,a\n{kept}3,1\n"
    assert [copy.read_bytes() for copy in tmp_path.glob("metrics.1.csv")] == [content] * is_damaged
    assert sum("metrics.1.csv is the file as it was" in str(each.message) for each in recwarn) == is_damaged


def test_a_resume_keeps_damaged_events_and_the_earlier_config(fit):
    folder = fit(callbacks=[Warn("actor/entropy > 0")], max_steps=1, config="a: 1\n").folder
    first = (folder / "events.jsonl").read_text()
    (folder / "events.jsonl").write_text(damaged := f'{{"step\n[]\n{first}')
    with pytest.warns(UserWarning, match=r"events.jsonl goes on without its unreadable lines \(2\)"):
        fit(folder=folder, ckpt_path="last", config="a: 2\n")
    fit(folder=folder, ckpt_path="last", max_steps=3, config="a: 2\n")

    assert [file.read_text() for file in sorted(folder.glob("events.*"))] == [damaged, first]
    assert [file.read_text() for file in sorted(folder.glob("config.*"))] == ["a: 1\n", "a: 2\n"]


@pytest.mark.parametrize("name", ["checkpoints", "rollouts"])
@pytest.mark.parametrize("spoil", [Path.touch, lambda path: path.symlink_to("unmounted")], ids=["file", "broken_link"])
def test_a_part_of_the_folder_that_cannot_be_written_is_refused_at_the_start(fit, tmp_path, name, spoil):
    (tmp_path / "metrics.csv").write_text("step,a\n1,2\n")
    spoil(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"Cannot write to .*{name}: it is a file, a broken link"):
        fit(folder=tmp_path, ckpt_path="last")
    assert contents(tmp_path) == before


def test_a_broken_link_in_place_of_runs_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to("unmounted/runs")
    with pytest.raises(UsageError, match="Cannot write to the run folder"), RunFolder(None).claim(None, False):
        pass
