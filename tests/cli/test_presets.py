"""The shipped configs and presets, live and replayed."""

import json
from pathlib import Path

import pytest
import yaml

import lit_rlhf.callbacks
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.replay import read_callbacks
from lit_rlhf.conditions.standard import standard_conditions
from lit_rlhf.history.reading import read_history
from tests.tiny import ROOT, read_jsonl, read_metrics

pytestmark = pytest.mark.slow

PRESETS = sorted((ROOT / "callbacks").glob("*.yaml"))
RECOMMENDED = ROOT / "callbacks/recommended.yaml"
HEALTHY, HACKED = (ROOT / f"tests/data/sentiment-{name}.csv" for name in ("healthy", "hacked"))
VERL_RUN = "runs/verl-qwen2.5-0.5b-gsm8k-ppo.csv"


@pytest.fixture
def replay(command):
    def run(metrics, *presets):
        status, out, _ = command("replay", metrics, *(flag for preset in presets for flag in ("--config", preset)))
        assert status == 0
        events = [json.loads(line) for line in out.splitlines()]
        return [
            (event["step"], event["action"]) for event in events if event["action"] in ("pause", "rollback", "stop")
        ]

    return run


def stability_callbacks(*flags):
    callbacks = ConfiguredRun("fit", list(map(str, flags))).trainer.callbacks
    return [callback for callback in callbacks if isinstance(callback, lit_rlhf.callbacks.StabilityCallback)]


@pytest.mark.filterwarnings("ignore:.*reverse KL")
@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_config_builds(path):
    added = stability_callbacks("-c", path, "--trainer.accelerator=cpu")
    assert bool(added) == path.name.startswith("qwen2.5")  # the two recipes


@pytest.mark.parametrize("recipe", ["three_phase", "conservative"])
def test_a_recipes_config_holds_its_preset(recipe):
    config, preset = (ROOT / name for name in (f"configs/qwen2.5_7b_{recipe}.yaml", f"callbacks/{recipe}.yaml"))
    assert len({str(yaml.safe_load(path.read_text())["trainer"]["callbacks+"]) for path in (config, preset)}) == 1


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.name)
def test_every_preset_trains_and_is_in_the_catalogue(command, config, preset):
    flags = ["--model.actor_lr=1e-4", "--model.mini_batches=2"]
    assert command("fit", "-c", config, "-c", preset, *flags)[0] == 0
    assert list(yaml.safe_load(preset.read_text())["trainer"]) == ["callbacks+"]
    assert preset.name in (ROOT / "callbacks/README.md").read_text()


def test_presets_stack_and_a_later_callback_replaces_its_namesake(config):
    tuned = [{"class_path": "Rollback", "init_args": {"when": "kl/ref > 9", **more}} for more in ({}, {"name": "Too"})]
    Path("tuned.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks+": tuned}}))

    callbacks = stability_callbacks(
        "-c", config, "-c", RECOMMENDED, "-c", "tuned.yaml", "--trainer.callbacks+=DualClip"
    )

    names = "GradientGuard StepBrake LRBackoff SamplerGuard Leash NoLearning Rollback Too DualClip"
    assert [callback.name for callback in callbacks] == names.split()
    assert [condition.limit for condition in callbacks[6].conditions] == [9]


def test_autopilot_is_recommended_and_a_steered_rate():
    presets = (RECOMMENDED, ROOT / "callbacks/autopilot.yaml")
    recommended, autopilot = (yaml.safe_load(path.read_text())["trainer"]["callbacks+"] for path in presets)
    assert autopilot == [*recommended, {"class_path": "AdaptiveLR", "init_args": {"tasks": ["rl"]}}]


def settings(value):
    if isinstance(value, list | tuple):
        return list(map(settings, value))
    if type(value).__module__.startswith("lit_rlhf"):
        return type(value), {name: settings(each) for name, each in vars(value).items() if name != "_key"}
    return value


def test_the_report_judges_by_the_conditions_of_recommended():
    assert settings(read_callbacks([RECOMMENDED])[-1].conditions) == settings(list(standard_conditions().values()))


def test_recommended_in_python_is_the_preset():
    assert settings(lit_rlhf.callbacks.recommended()) == settings(read_callbacks([RECOMMENDED]))


def test_the_saved_config_rebuilds_the_callbacks(command, config):
    command("fit", "-c", config, "-c", RECOMMENDED, "--trainer.default_root_dir=run")
    saved, given = (stability_callbacks("-c", config, "-c", path) for path in ("run/config.yaml", RECOMMENDED))
    assert [list(callback.state_dict()) for callback in saved] == [list(callback.state_dict()) for callback in given]


def test_recommended_saves_a_grpo_run_with_no_reference_and_one_update(command, config):
    flags = ["--model.algorithm=grpo", "--model.use_reference=false", "--model.actor_lr=0.3"]
    status, *_ = command("fit", "-c", config, "-c", RECOMMENDED, *flags, "--trainer.default_root_dir=run")

    first = [(event["callback"], event["action"]) for event in read_jsonl("run/events.jsonl") if event["step"] == 1]
    assert status == 0 and first == [("LRBackoff", "adjust"), ("Rollback", "rollback")]


def test_a_flag_lifts_what_a_resume_would_inherit(command, config):
    flags = ["-c", config, "--trainer.default_root_dir=run"]
    flags.append("--trainer.callbacks+={class_path: LRBackoff, init_args: {when: [step > 0]}}")
    command("fit", *flags)
    status, _, err = command("fit", *flags, "--ckpt_path=last", "--trainer.max_steps=3", "--lift_remedies=true")

    rates = [float(row["actor/lr"]) for row in read_metrics("run") if row["actor/lr"]]
    assert status == 0 and rates == pytest.approx([0.01, 0.005, 0.01]) and "keeps" not in err


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{class_path: Rolback}", "Did you mean 'Rollback'?"),
        ("{class_path: Rollback, init_args: {when: [kl is big]}}", "Cannot read the condition 'kl is big'"),
        ("{class_path: Rollback, init_args: {when: [a > 1], retrys: 1}}", "Did you mean 'retries'?"),
        ("{class_path: Warn, init_args: {when: [{class_path: Abov}]}}", "Did you mean 'Above'?"),
        ("{class_path: Warn, init_args: {when: [{class_path: Above, init_args: {metric: a}}]}}", "limit"),
        ("{class_path: AdaptiveKL, init_args: {start: 20}}", "shares of the run"),
        ("{class_path: AdaptiveKL}, {class_path: KLSchedule, init_args: {phases: [[0, 1]]}}", "both control kl_coef"),
    ],
)
def test_a_bad_preset_gets_one_line(command, config, entry, cause):
    Path("bad.yaml").write_text(f"trainer:\n  callbacks+: [{entry}]")
    for arguments in (["fit", "-c", config], ["replay", HEALTHY]):
        status, _, err = command(*arguments, "-c", "bad.yaml")
        assert status == 2 and err.count("\n") == 1 and len(err) < 300 and cause in err


def test_recommended_leaves_the_healthy_run_and_catches_the_hacked_one(command, replay):
    assert replay(HEALTHY, RECOMMENDED) == []
    ((step, action),) = replay(HACKED, RECOMMENDED)
    leashed = json.loads(command("replay", HACKED, "-c", RECOMMENDED)[1].splitlines()[0])
    assert (leashed["callback"], action) == ("Leash", "rollback") and step <= leashed["step"] + 2
    assert min(metrics["response/distinct_2"] for _, metrics in read_history(HACKED)[: leashed["step"]]) > 0.8


def test_on_verls_healthy_run_only_the_recipes_interfere(replay, shared):
    assert replay(shared / VERL_RUN, RECOMMENDED) == []
    assert replay(shared / VERL_RUN, ROOT / "callbacks/three_phase.yaml")[-1] == (13, "stop")
    assert replay(shared / VERL_RUN, ROOT / "callbacks/conservative.yaml") == [(36, "rollback")]


def test_replay_notes_a_missing_metric(command):
    assert "Rollback skips what depends on 'val/score'" in command("replay", HEALTHY, "-c", RECOMMENDED)[2]


def test_a_calibrated_preset_spares_its_baseline_and_catches_the_hacked_run_sooner(command, replay, tmp_path):
    (tmp_path / "fitted.yaml").write_text(command("calibrate", HEALTHY)[1])

    assert replay(HEALTHY, RECOMMENDED, tmp_path / "fitted.yaml") == []
    assert replay(HACKED, tmp_path / "fitted.yaml")[-1] < replay(HACKED, RECOMMENDED)[-1]
