"""What a resume changes gives a new baseline, and what it inherits is said."""

import shutil

import pytest

from lit_rlhf.callbacks import Leash, LRBackoff
from lit_rlhf.conditions import Above
from tests.causes.troubles import ONSET, Grader, findings, prompts, rollback, settings
from tests.tiny import Run, read_metrics

pytestmark = pytest.mark.slow

RESUMABLE = {"enable_checkpointing": True, "val_check_interval": 2, "ckpt_path": "last"}


def validated(folder, ease=1, **data):
    return {"val_files": prompts(folder / "val.jsonl", lambda step: ease, steps=2)} | data


@pytest.fixture(scope="module")
def begun(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("begun")
    return Run(
        folder / "run", tiny(), callbacks=[rollback()], **settings(folder, ONSET, validated(folder), **RESUMABLE)
    )


@pytest.mark.filterwarnings("ignore::lit_rlhf.errors.UsageWarning")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: validated(folder), None),
        (lambda folder: validated(folder, rewards=[Grader("less one")]), "reward changed"),
        (lambda folder: validated(folder, ease=0.2), "validation changed"),
        (lambda folder: validated(folder, train_files=prompts(folder / "hard.jsonl", lambda _: 0.2, 30)), "prompts"),
    ],
    ids=["nothing", "reward", "validation", "prompts"],
)
def test_a_change_is_no_reason_for_a_rollback(fit, tmp_path, begun, change, cause):
    folder = shutil.copytree(begun.folder, tmp_path / "run")
    run = fit(folder=folder, callbacks=[rollback()], **settings(tmp_path, ONSET + 6, change(tmp_path), **RESUMABLE))

    assert findings(run) == ([("adjust", cause)] if cause else [])
    assert {event["step"] for event in run.events} <= {ONSET + 1}


def test_a_hold_survives_a_resume(fit, tmp_path):
    def run(folder, steps):
        options = settings(tmp_path, steps, {"rewards": [Grader("flipped", ONSET + 4)]}, enable_checkpointing=True)
        return fit(folder=tmp_path / folder, callbacks=[rollback()], ckpt_path="last", **options)

    run("broken", ONSET + 2)
    resumed, unbroken = run("broken", ONSET + 6), run("unbroken", ONSET + 6)

    assert resumed.events == unbroken.events != []
    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)


def test_it_says_what_it_inherits_and_can_lift_it(fit, tmp_path, usage_warnings):
    def run(steps, **trainer):
        once = [Above("step", 0, end=0.01) for _ in range(2)]
        guards = [LRBackoff(once[0], recover_after=None), Leash(once[1], drift=1e-4)]
        return fit(folder=tmp_path / "run", callbacks=guards, max_steps=steps, ckpt_path="last", **trainer)

    run(2)
    kept = run(3)
    said = usage_warnings()
    lifted = run(4, lift_remedies=True)

    assert len(said) == 2 and all("--lift_remedies true" in text for text in said) and usage_warnings() == said
    assert "0.5" in said[0] and "leash" in said[1]
    assert kept.column("actor/lr")[1:] == pytest.approx([5e-4, 5e-4, 1e-3])
    assert [bool(row["actor/leash_loss"]) for row in read_metrics(lifted.folder)[2:]] == [True, False]
