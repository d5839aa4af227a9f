import pytest
import torch
from transformers import AutoModelForSequenceClassification

from lit_rlhf import UsageError
from lit_rlhf.cli import main
from lit_rlhf.cli.replay import read_callbacks
from lit_rlhf.rewards import EnsembleReward, Reward
from lit_rlhf.rollout import Prompt, Sample
from tests.parallel.launch import on_ranks, report
from tests.tiny import PROMPTS, ROOT, Run, build_model, read_metrics


class Scaled(Reward):
    def __init__(self, scale, shift=0.0, overrated=None):
        super().__init__(f"times{scale}")
        self.scale, self.shift, self.overrated = scale, shift, overrated

    def __call__(self, samples):
        numbers = (9 if sample.response == self.overrated else len(sample.response) for sample in samples)
        return [self.scale * number + self.shift if number else None for number in numbers]


def scored(reward, *texts):
    return reward.verdicts([Sample(Prompt("q"), text) for text in texts])


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"combine": "mean_minus_std", "std_coef": 0.5}, 1.75)])
def test_members_meet_on_one_scale_that_stays_and_a_hack_of_one_shows(options, expected):
    reward = EnsembleReward([Scaled(1), Scaled(100, -7, overrated="!!")], **options)
    first = scored(reward, "a", "aaa", "")
    assert [(each.score, each.extras.get("disagreement")) for each in first] == [(-1, 0), (1, 0), (None, None)]
    (hack,) = scored(reward, "!!")
    assert (hack.score, hack.extras["disagreement"]) == (expected, 3.5)


def test_equal_responses_set_no_scale():
    reward = EnsembleReward([Scaled(1), Scaled(3)])
    assert [each.score for texts in (["a", "b"], ["a", "aaaaa"]) for each in scored(reward, *texts)] == [0, 0, -1, 1]


def test_a_member_may_count_against_a_response():
    against = Scaled(2)
    against.weight = -1
    assert [each.score for each in scored(EnsembleReward([Scaled(-1), against]), "a", "aaa")] == [1, -1]


def test_one_model_is_no_ensemble():
    with pytest.raises(UsageError, match="two or more"):
        EnsembleReward(["one"])


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    options = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
    return [build_model(tmp_path_factory.mktemp(name), name, **options) for name in ("llama", "gpt2")]


def logged(folder, policy, scorers, **options):
    run = Run(folder, policy, data={"rewards": [EnsembleReward(scorers)]}, **{"max_steps": 3} | options)
    return run.column("reward/score") + run.column("reward/ensemble_disagreement")


def on_two(folder, policy, scorers):
    report(folder, logged(folder / "two", policy, scorers, devices=2))


def test_the_scale_is_the_same_after_a_resume_and_on_two_ranks(tmp_path, tiny, scorers):
    straight = logged(tmp_path / "straight", tiny(), scorers)
    logged(tmp_path / "cut", tiny(), scorers, max_steps=1)
    assert logged(tmp_path / "cut", tiny(), scorers, ckpt_path="last") == straight
    torch.testing.assert_close(on_ranks(on_two, tmp_path, tiny(), scorers)[0], straight, atol=1e-3, rtol=0)


def test_a_config_names_its_members(tmp_path, tiny, scorers):
    members = f"[{scorers[0]}, {{class_path: ClassifierReward, init_args: {{model: {scorers[1]}, add_eos: false}}}}]"
    flags = [f"--model.policy={tiny()}", f"--data.train_files={PROMPTS}", "--data.prompts_per_iteration=4"]
    flags += ["--data.max_new_tokens=4", f"--data.rewards={{class_path: ensemble, init_args: {{models: {members}}}}}"]
    assert main(["fit", *flags, "--trainer.max_steps=1", f"--trainer.default_root_dir={tmp_path}"]) == 0
    assert float(read_metrics(tmp_path)[0]["reward/ensemble_disagreement"]) > 0
    assert main(["check", f"--config={tmp_path}/config.yaml"]) == 0


def test_the_preset_rolls_back_when_the_members_part(fit):
    class Hacked(Scaled):
        def __call__(self, samples):
            return [len(sample.response) + 20.0 * (self.progress.global_step >= 2) for sample in samples]

    rewards = [EnsembleReward([Hacked(1), Scaled(2)])]
    run = fit(data={"rewards": rewards}, callbacks=read_callbacks([ROOT / "callbacks/disagreement.yaml"]), max_steps=5)
    assert [(event["step"], event["action"]) for event in run.events] == [(5, "rollback")]
