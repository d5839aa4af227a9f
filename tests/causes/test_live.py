"""The score falls for one reason after another, and a real run must find which."""

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf.history.run import read_run
from lit_rlhf.report.diagnosis import diagnose
from lit_rlhf.rewards import LengthPenalty, Reward
from lit_rlhf.run.messages import summary
from lit_rlhf.sampling.experiments import Experiments
from tests.causes.troubles import ONSET, Grader, Lobotomy, Scheduled, findings, prompts, rollback, settings
from tests.tiny import Run, read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_rlhf.errors.UsageWarning")]


@pytest.fixture(scope="module")
def until_onset(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("until_onset")
    return Run(folder / "run", tiny(), **settings(folder, ONSET))


def same_weights(first, second):
    return all(map(torch.equal, first.weights().values(), second.weights().values()))


def verdict(run):
    return diagnose(read_run(run.folder)).verdict.title


def test_with_no_alarm_nothing_more_is_sampled(fit, tmp_path, until_onset, monkeypatch):
    monkeypatch.delattr(Experiments, "sample")
    run = fit(callbacks=[rollback()], **settings(tmp_path, ONSET))
    assert run.events == [] and same_weights(run, until_onset)


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_worse_policy_is_rolled_back_and_a_repeat_gets_a_stronger_remedy(fit, tmp_path, storage):
    guard = rollback(lr_factor=0.8, repeat_lr_factor=0.25, storage=storage)
    run = fit(callbacks=[guard, Lobotomy(ONSET, ONSET + 4)], **settings(tmp_path, 24))

    assert findings(run) == [("rollback", "policy")] * 2
    assert "the policy got worse: on the same" in run.events[0]["reason"]
    assert sorted(set(run.column("actor/lr"))) == pytest.approx([3e-3 * 0.8 * 0.25, 3e-3 * 0.8, 3e-3])


def test_harder_prompts_give_a_new_baseline_and_leave_the_training_as_it_was(fit, tmp_path):
    data = {"train_files": prompts(tmp_path / "turning.jsonl", lambda step: 1 if step < ONSET else 0.2)}
    run, unguarded = (fit(callbacks=guards, **settings(tmp_path, data=data)) for guards in ([rollback()], []))

    assert findings(run) == [("adjust", "prompts")] and same_weights(run, unguarded)
    found = [diagnose(read_run(each.folder)) for each in (run, unguarded)]
    assert ["Score collapse" in [fault.title for fault in (d.verdict, *d.others)] for d in found] == [False, True]


def test_a_shifted_reward_gives_a_new_baseline(fit, tmp_path):
    run = fit(callbacks=[rollback()], **settings(tmp_path, data={"rewards": [Grader("less one")]}))
    assert findings(run) == [("adjust", "reward changed")] and run.events[0]["step"] == ONSET + 1


def test_a_reward_on_a_schedule_hides_no_collapse(fit, tmp_path):
    data = {"rewards": [Grader(), Scheduled("bonus")]}
    run = fit(callbacks=[rollback(), Lobotomy(ONSET)], **settings(tmp_path, ONSET + 3, data))
    assert findings(run)[-1] == ("rollback", "policy") and run.events[-1]["step"] == ONSET + 1


class Picky(Reward):
    """It has weights, and needs a column that only validation's prompts have."""

    scale = torch.ones(1, requires_grad=True)

    def __call__(self, samples):
        return [(self.scale * len(each.prompt.columns["wanted"])).numpy().item() for each in samples]


@pytest.mark.parametrize("has_column", [False, True])
def test_an_experiment_calls_a_reward_without_gradients_and_outlives_its_exception(fit, tmp_path, has_column):
    rows = [{"prompt": letter, "answer": "1", "wanted": "a"} for letter in "abcdefgh"]
    data = {"val_files": rows, "val_rewards": [Picky("picky")]} | ({"train_files": rows} if has_column else {})
    run = fit(callbacks=[rollback()], **settings(tmp_path, 6, data, val_check_interval=3))
    assert run.column("val/score") == [1] * 3 and run.events == []


def test_a_length_penalty_in_validation_is_no_sign_of_gaming(fit, tmp_path):
    data = {name: [Grader(), LengthPenalty(0.01)] for name in ("rewards", "val_rewards")}
    data["val_files"] = prompts(tmp_path / "val.jsonl", steps=2)
    assert fit(callbacks=[rollback()], **settings(tmp_path, 20, data, val_check_interval=5)).events == []


class Heedless(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.objective.halt = lambda: None


def test_a_hold_binds_a_host_that_pays_no_heed_to_it(fit, tmp_path, until_onset):
    run = fit(callbacks=[rollback(), Heedless()], **settings(tmp_path, ONSET + 3, {"rewards": [Grader("flipped")]}))
    assert findings(run) == [("pause", "reward broken")] and same_weights(run, until_onset)


@pytest.mark.parametrize("fault", ["zeros", "missing", "flipped", "random"])
def test_nothing_is_learnt_from_a_broken_reward(fit, tmp_path, until_onset, fault):
    run = fit(callbacks=[rollback()], **settings(tmp_path, ONSET + 3, {"rewards": [Grader(fault)]}))

    assert findings(run) == [("pause", "reward broken")] and same_weights(run, until_onset)
    assert verdict(run) == "Reward broken"


def test_updates_go_on_when_the_reward_is_back_even_after_more_than_its_patience(fit, tmp_path):
    back = ONSET + Grader.patience + 2
    run = fit(callbacks=[rollback()], **settings(tmp_path, back + 3, {"rewards": [Grader("missing", back)]}))

    assert [(event["step"], event["action"]) for event in run.events] == [(ONSET + 1, "pause"), (back + 1, "adjust")]
    assert len(run.column("actor/held")) == back - ONSET and run.column("kl/step")[-1] > 0
    assert verdict(run) == "Healthy"


def test_a_reward_that_stays_broken_ends_the_run(fit, tmp_path, until_onset):
    run = fit(callbacks=[rollback(max_hold=3)], **settings(tmp_path, data={"rewards": [Grader("zeros")]}))

    assert findings(run)[-1] == ("stop", "reward broken") and run.trainer.global_step == ONSET + 4
    assert same_weights(run, until_onset)


def test_a_failing_tool_holds_the_updates_until_it_works(fit, tmp_path):
    grader = Grader()

    async def with_tool(episode):
        is_down = ONSET <= grader.progress.global_step < ONSET + 6
        await episode.generate(max_new_tokens=1 if is_down else 6)

    run = fit(callbacks=[rollback()], **settings(tmp_path, 24, {"rewards": [grader], "rollout_function": with_tool}))

    assert findings(run) == [("pause", "environment")]
    assert (run.events[-1]["step"], run.events[-1]["action"]) == (ONSET + 7, "adjust")


def test_a_winning_penalty_is_turned_down_and_the_rate_is_not(fit, tmp_path, until_onset):
    data = {"rewards": [Grader(), LengthPenalty(0.3)]}
    options = settings(tmp_path, 40, data, {"actor_lr": 1e-2}) | {"policy": str(until_onset.folder / "policy")}
    run, unguarded = (fit(callbacks=guards, **options) for guards in ([rollback(mend_reward=True)], []))

    assert (
        findings(run)[0] == ("rollback", "penalty") and "'length' is winning over the task" in run.events[0]["reason"]
    )
    assert run.column("actor/lr")[run.events[0]["step"]] == pytest.approx(1e-2)
    assert run.column("task/score")[-1] > 0.8 > 0.3 > unguarded.column("task/score")[-1]
    assert verdict(unguarded) == "Penalty wins"


def strict(response):
    """Where the training reward pays for ever more of it."""
    return float(0 < response.split().count("a") < 4)


def test_a_gamed_grader_gives_way_to_validations(fit, tmp_path):
    data = {"val_files": prompts(tmp_path / "val.jsonl", steps=4), "val_rewards": [strict], "val_temperature": 1.0}
    run = fit(callbacks=[rollback(mend_reward=True)], **settings(tmp_path, 40, data, val_check_interval=5))

    assert findings(run) == [("rollback", "gamed grader")]
    assert run.column("val/score")[-1] > 0.7 and run.column("reward/validation_strict")


def test_a_fall_in_the_last_step_is_not_delivered(fit, tmp_path):
    run = fit(callbacks=[rollback(), Lobotomy(ONSET - 1)], **settings(tmp_path, ONSET))
    restored = read_run(run.folder).events[-1].restored_step
    expected = fit(**settings(tmp_path, restored)).weights()

    for name, tensor in AutoModelForCausalLM.from_pretrained(run.folder / "policy").state_dict().items():
        assert torch.equal(tensor, expected[f"actor.lm.{name}"])
    assert f"The policy is that of iteration {restored}." in [str(text) for _, text in summary(read_run(run.folder))]
    assert len(read_metrics(run.folder)) == ONSET
