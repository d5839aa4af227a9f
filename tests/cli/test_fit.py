import json
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import PreTrainedModel

from lit_rlhf import UsageError
from lit_rlhf.cli.configured import ConfiguredRun
from tests.tiny import ROOT, read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*validation prompts are training prompts too")]


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(command, config):
    status, out, err = command("fit", "--config", config, "--data.engine", "TorchEngine", "--seed_everything", 3)
    (first,) = Path("runs").iterdir()
    command("fit", "--config", first / "config.yaml", "--trainer.default_root_dir", "same")
    command("fit", "--config", first / "config.yaml", "--trainer.default_root_dir", "other", "--seed_everything", 4)

    assert (status, out) == (0, "")
    assert "iteration 2/2" in err and "warning" not in err
    assert yaml.safe_load((first / "config.yaml").read_text())["data"]["val_files"][0].endswith("prompts.jsonl")
    first, same, other = (read_metrics(folder, without_times=True) for folder in (first, "same", "other"))
    assert first == same != other


def test_validate_scores_the_start_a_checkpoint_and_an_export(command, config):
    command("fit", "--config", config, "--trainer.default_root_dir", "run", "--trainer.max_steps", 4)
    start, end = (float(read_metrics("run")[row]["val/score"]) for row in (0, -1))

    def score(*flags):
        return json.loads(command("validate", "--config", config, *flags)[1])["val/score"]

    assert start != end
    assert score() == pytest.approx(start)
    assert score("--ckpt_path", "run/checkpoints/step_000004") == pytest.approx(end)
    assert score("--ckpt_path", "last", "--trainer.default_root_dir", "run") == pytest.approx(end)
    assert score("--model.policy", "run/policy") == pytest.approx(end)
    assert score("--trainer.logger", "TensorBoardLogger") == pytest.approx(start)
    assert sorted(path.name for path in Path().iterdir()) == ["run", config]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model.actr_lr 1", "no option 'model.actr_lr'. Did you mean 'model.actor_lr'?"),
        ("--model.temperature 1", "Did you mean 'data.temperature'?"),
        ("--model.actor_lr fast", "model.actor_lr"),
        ("--model.actor_lr=-1", "actor_lr must be 0 or more"),
        ("--model.algorithm gpro", "Did you mean 'grpo'?"),
        ("--model.policy ./no/such/model", "Cannot load the model './no/such/model'"),
        ("--model.critic ./no/such/model", "Cannot load the model './no/such/model'"),
        ("--model.advantage nowhere.mine", "No module named 'nowhere'"),
        ("--model.kl_in loss --model.kl_estimator k1", "does nothing in the loss"),
        ("--model.use_reference false --model.kl_coef 0.1", "Set kl_coef to 0"),
        ("--model.mini_batch_responses 3", "does not divide the 4 responses"),
        ("--model.algorithm grpo --data.samples_per_prompt 1", "samples_per_prompt must be 2 or more"),
        ("--data.prompts_per_iteration 0", "prompts_per_iteration must be above 0"),
        ("--data.prompts_per_iteration 9", "hold only 8 prompts"),
        ("--data.max_new_tokens 64", "no room for a prompt"),
        ("--data.train_files missing.jsonl", "missing.jsonl does not exist"),
        ("--data.prompt_column text", "line 1 has no column 'text'"),
        ("--data.engine Torch", "Torch"),
        ("--data.rewards [GSM8KReward]", "has no ground truth"),
        ("--trainer.strategy ddp", "trainer.strategy is 'ddp'"),
        ("--trainer.val_check_interval 0", "val_check_interval must be above 0"),
        ("--trainer.val_check_interval 00:01:00:00", "counts iterations"),
        ("--trainer.accelerator mps", "Set trainer.accelerator to cpu"),
        ("--trainer.default_root_dir s3://bucket/run", "mounted file system"),
        ("--trainer.devices 0", "devices"),
        ("--trainer.precision 16-true", "trainer.precision"),
        ("--trainer.gradient_clip_val 1", "Use model.max_grad_norm"),
        ("--trainer.default_root_dir tiny.yaml", "Cannot write to the run folder"),
        ("--ckpt_path nowhere", "checkpoint nowhere does not exist"),
        ("--checkpoint_every 0", "checkpoint_every must be above 0"),
        ("--config missing.yaml", "missing.yaml does not exist"),
    ],
)
def test_a_mistake_gets_one_line_before_any_weights_load(command, config, monkeypatch, flags, cause):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))

    status, out, err = command("fit", "--config", config, *flags.split())

    assert (status, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model:\n  kl_cof: 1", "Did you mean 'model.kl_coef'?"),
        ("model: [\n", "line 2 is not valid YAML"),
        ("config: other.yaml", "Repeat --config"),
        ("trainer: 3", "section trainer must hold options"),
        ("- 1", "must hold sections"),
        ('model:\n  algorithm: "\\e[2J"', "\\x1b[2J"),
        ("trainer:\n  max_steps: 1\ntrainer:\n  devices: 1", "line 3 is not valid YAML: it repeats the key 'trainer'"),
        ("data:\n  max_new_tokens:", "data.max_new_tokens is empty or null"),
        ("checkpoint_every: null", "checkpoint_every is empty or null"),
        ("trainer:\n  max_steps: null", "trainer.max_steps is empty or null"),
        ("data:\n  rewards: {class_path: gsm8k, init_args: {weight: null}}", "GSM8KReward's weight is empty"),
        ("model:\n  kl_coef: !!bool maybe", "does not fit its type"),
        ("model:\n  policy: caf\xe9", "line 2 is not UTF-8"),
        ("model: " + "[" * 200_000, "nest"),
        ("model" + ".a" * 100 + ": 1", "nests more than 64"),
        ("model: &a [*a]", "nests more than 64"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "100,000 values"),
        ("#" * (4 * 2**20 + 1), "too long"),
        ("model:\n  algorithm: " + "x" * 5000, "x [...] x"),
        ("data:\n  resample_flat_groups: " + "9" * 400, "too large"),
        ("trainer:\n  callbacks: {class_path: Warn, init_args: {1: 2}}", "no argument '1'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_gets_one_line(command, config, text, cause):
    Path("bad.yaml").write_text(text, "latin-1")
    status, _, err = command("fit", "--config", config, "--config", "bad.yaml")
    assert status == 2 and err.count("\n") == 1 and cause in err


def test_a_config_may_be_utf16_and_merge_a_mapping(config):
    Path("mine.yaml").write_text("model:\n  <<: {kl_coef: 0.1}\n  kl_coef: 0.25", "utf-16")
    assert ConfiguredRun("fit", ["-c", config, "-c", "mine.yaml"]).model.kl_coef == 0.25


@pytest.mark.parametrize("by_epoch", ["--trainer.check_val_every_n_epoch=1", "--trainer.val_check_interval=1.0"])
def test_an_empty_section_changes_nothing_and_validation_can_go_by_epoch(command, config, by_epoch):
    Path("empty.yaml").write_text("model:\ntrainer:\n  # max_steps: 3")
    flags = ["--trainer.default_root_dir=run", by_epoch, "--trainer.max_steps=3"]
    command("fit", "-c", config, "-c", "empty.yaml", *flags)
    assert [row["step"] for row in read_metrics("run") if row["val/score"]] == ["0", "2", "3"]


def test_a_whole_float_between_validations_counts_iterations(config):
    trainer = ConfiguredRun("fit", ["-c", config, "--trainer.val_check_interval=50.0"]).trainer
    assert (repr(trainer.val_check_interval), trainer.check_val_every_n_epoch) == ("50", None)
    with pytest.raises(UsageError, match="neither iterations nor a share"):
        ConfiguredRun("fit", ["-c", config, "--trainer.val_check_interval=2.5"])


def test_a_list_is_replaced_whole_or_added_to(config):
    Path("replace.yaml").write_text("data:\n  rewards:\n  - class_path: GSM8KReward")
    Path("add.yaml").write_text("data:\n  rewards+:\n  - class_path: GSM8KReward")

    def rewards(*flags):
        return [(r.name, r.weight) for r in ConfiguredRun("fit", ["-c", config, *flags]).datamodule.mix.rewards]

    assert rewards("-c", "replace.yaml") == rewards("--data.rewards=[GSM8KReward]") == [("gsm8k", 1)]
    assert rewards("-c", "add.yaml") == rewards("--data.rewards+=GSM8KReward") == [("share_of_a", 2), ("gsm8k", 1)]


def test_init_writes_the_configs_and_keeps_a_users_edits(command, tmp_path):
    command("init", tmp_path)
    (tmp_path / "configs/gsm8k_ppo.yaml").write_text("mine")
    status, _, err = command("init", tmp_path)

    assert status == 0 and "Kept your" in err and (tmp_path / "configs/gsm8k_ppo.yaml").read_text() == "mine"
    for name in ("configs/prompts/sentiment_val.jsonl", "callbacks/README.md"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def test_a_flag_that_names_another_class_drops_the_configs_arguments(config):
    Path("vllm.yaml").write_text("data:\n  engine: {class_path: VLLMEngine, init_args: {sleep: false}}")

    def engine(*flags):
        return ConfiguredRun("fit", ["-c", config, "-c", "vllm.yaml", *flags]).datamodule.engine

    assert type(engine("--data.engine", "TorchEngine")).__name__ == "TorchEngine"
    assert not engine("--data.engine=VLLMEngine", "--data.engine.dtype=float16").sleep


def test_a_moved_runs_own_config_resumes_it_from_another_working_folder(command, config, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny(), "model")
    Path("mine.py").write_text("def length(response): return len(response)")
    command(
        "fit", "-c", config, "--model.policy=model", "--data.rewards=mine.py:length", "--trainer.default_root_dir=a"
    )
    (tmp_path / "elsewhere").mkdir()
    Path("a").rename("elsewhere/b")
    monkeypatch.chdir("elsewhere")

    assert command("fit", "-c", "b/config.yaml", "--ckpt_path=last", "--trainer.max_steps=3")[0] == 0
    assert read_metrics("b")[-1]["step"] == "3" and [path.name for path in Path().iterdir()] == ["b"]
