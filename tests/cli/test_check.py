import json
import re
import shutil
import subprocess
import sys
import weakref
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import PreTrainedModel

from lit_rlhf import DPOModule, RLHFModule, SFTModule
from lit_rlhf.callbacks import EntropyBonus, Leash
from lit_rlhf.callbacks.hooks.snapshots import SnapshotStore
from lit_rlhf.checks.dry_run_monitor import DryRunMonitor
from lit_rlhf.checks.setup import Machine
from lit_rlhf.engines import TorchEngine
from tests.tiny import ROOT, read_metrics, write_jsonl

pytestmark = pytest.mark.slow

CONTROLLERS = "--trainer.callbacks+=AdaptiveKL --trainer.callbacks+=KLSchedule --trainer.callbacks.phases=[[0,1]]"
REWARDS = """
def raises(response): return 1 / 0
def no_number(response): return "high"
def first_word(response): return len(response.split()[0])
"""


@pytest.fixture
def check(command, config, tiny):
    """Runs `check` in a folder that holds some mistakes to choose from."""
    write_jsonl(Path("held_out.jsonl"), ["k l", "l m"])
    write_jsonl(Path("long.jsonl"), ["a b c d"] * 8)
    write_jsonl(Path("chat.jsonl"), [{"prompt": [{"role": "user", "content": "a"}]}] * 8)
    Path("mine.py").write_text(REWARDS)
    shutil.copytree(tiny(), "untemplated", ignore=shutil.ignore_patterns("*.jinja"))
    shutil.copytree(tiny("llama"), "huge")
    sizes = {"hidden_size": 32768, "intermediate_size": 131072, "num_hidden_layers": 80}
    Path("huge/config.json").write_text(json.dumps(json.loads(Path("huge/config.json").read_text()) | sizes))
    return lambda *flags, name="check": command(name, "-c", config, "--data.val_files=held_out.jsonl", *flags)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(("solution", "is_warned"), [("def f(): return 1", False), ("def f(): return 2", True)])
def test_it_runs_reference_solutions(check, solution, is_warned):
    rows = [{"prompt": letter, "test": "assert f() == 1", "canonical_solution": solution} for letter in "abcd"]
    reward = "[{class_path: CodeReward, init_args: {unsafe_no_isolation: true, timeout: 60}}]"
    files = ["--data.train_files", write_jsonl(Path("code.jsonl"), rows), "--data.val_files=null"]
    status, out, err = check(*files, "--data.rewards", reward)

    assert status == 0 and f"{1 - is_warned} for the reference solution" in out
    assert ("4 of 4 reference solutions fail" in " ".join(err.split())) == is_warned


def test_it_describes_a_sound_run_and_writes_nothing(check, no_weights):
    before = set(Path().iterdir())

    status, out, _ = check("--data.chat=true", "--model.algorithm=grpo", "--model.mini_batches=2")

    assert status == 0 and set(Path().iterdir()) == before
    for expected in (
        "| <s> a m\n",
        "A response ends at </s> or 6 tokens",
        "8 for training and 2 for validation",
        "share_of_a: 0 for an unrelated sentence",
        "4 prompts × 8 = 32 responses",
        "2 updates of 16 responses",
        "2 iterations: 1 epoch and 4 updates",
        "Adam's moments",
        "Found nothing that would fail",
    ):
        assert expected in out


@pytest.mark.parametrize(
    ("flags", "cause", "fix"),
    [
        ("--data.prompt_column=text", "has no column 'text'", "prompt"),
        ("--data.rewards=gsm8k", "has no ground truth", "data.ground_truth_column"),
        ("--data.rewards=mine.py:raises", "ZeroDivisionError", "Mend it"),
        ("--data.rewards=mine.py:no_number", "not 'high'", "Mend it"),
        ("--data.train_files=long.jsonl --data.max_prompt_tokens=3", "8 of 8 prompts", "Raise data.max_prompt_tokens"),
        ("--data.train_files=chat.jsonl --model.policy=untemplated", "no chat template", "instruction-tuned model"),
        ("--model.algorithm=grpo --data.samples_per_prompt=1", "compares a prompt's responses", "2 or more"),
        ("--model.policy=huge", "GiB of memory, but the", "Use "),
        ("--model.policy=huge --device_memory=80", "but a GPU has 80.0 GiB", "more GPUs"),
        (CONTROLLERS, "both control kl_coef", "Remove one"),
        ("--trainer.callbacks+=AdaptiveKL --model.use_reference=false", "needs a KL penalty", "use_reference"),
        ("--trainer.callbacks+=Warn --trainer.callbacks.when=kl/ref>1 --model.use_reference=false", "kl/ref", "never"),
        ("--trainer.callbacks+=Warn --trainer.callbacks.when=val/scor<1", "never logged", "'val/score'"),
        ("--trainer.callbacks+=Warn --trainer.callbacks.when=kl/reff>1", "never logged", "'kl/ref'"),
        ("--trainer.callbacks+=Warn --trainer.callbacks.when=reward/share_of>1", "never logged", "'reward/share_of_a'"),
        ("--trainer.accelerator=cuda --trainer.devices=64", "names 64 GPUs", "--device_memory 80"),
        ("--ckpt_path=nowhere", "nowhere", "does not exist"),
        ("--device_memroy=80", "no option", "'device_memory'"),
    ],
)
def test_it_catches_a_mistake_and_gives_the_fix(check, no_weights, flags, cause, fix):
    status, out, err = check(*flags.split())

    (error,) = [line for line in err.splitlines() if line.startswith("error: ")]
    assert status == 2 and cause in error and fix in error and "Found nothing" not in out


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ("--trainer.accelerator=cpu", True),
        ("--device_memory=80 --data.engine=TorchEngine", True),
        ("--device_memory=80 --data.engine=VLLMEngine", False),
        ("--device_memory=80", False),  # on GPUs, the default is vLLM
    ],
)
def test_routing_replay_needs_an_engine_that_reports_its_experts(check, no_weights, tiny, flags, is_refused):
    status, _, err = check("--model.policy", tiny("qwen3_moe"), "--model.routing_replay=sampler", *flags.split())

    assert status == (2 if is_refused else 0)
    assert ("routing_replay is sampler, but TorchEngine does not say" in err) == is_refused


def test_staleness_is_refused_where_the_default_engine_would_be_colocated(check, no_weights):
    assert check("--data.max_staleness=1", "--trainer.accelerator=cpu")[0] == 0
    status, _, err = check("--data.max_staleness=1", "--device_memory=80")
    assert status == 2 and "use VLLMServerEngine" in err


def test_it_knows_every_training_metric(fit):
    documented = re.findall(r"`(\w+/[a-z_0-9]+)`", (ROOT / "docs/reference/metrics.md").read_text())
    run, terms = fit(max_steps=1), [*EntropyBonus().logged_metrics(), *Leash("step > 0").logged_metrics()]
    policy = run.module.policy_source.name
    others = RLHFModule(policy, teacher=policy), SFTModule(policy), DPOModule(policy)
    of_others = [name for module in others for name in module.training_metrics]
    unknown = {*read_metrics(run.folder)[0], *(set(documented) - set(of_others))} - {
        *run.module.training_metrics,
        *terms,
    }
    assert (
        len(documented) > 40 and [name for name in unknown if not name.startswith(("val/", "reward/share_of_a"))] == []
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.callbacks.when=reward/share_of_a_crashed>1",
        "--trainer.callbacks.when=lr-AdamW>1 --trainer.callbacks+=LearningRateMonitor",
        "--trainer.callbacks.when=actor/b_loss>1 --trainer.callbacks+=EntropyBonus --trainer.callbacks.name=b",
    ],
)
def test_a_metric_that_may_be_logged_raises_no_alarm(check, flags):
    assert check("--trainer.callbacks+=Warn", *flags.split())[0] == 0


def test_it_shows_several_mistakes_at_once(check):
    _, _, err = check("--data.prompt_column=text", *CONTROLLERS.split(), "--model.policy=huge")
    assert err.count("error: ") == 3


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--model.actor_lr=1e-3", "actor_lr is 0.001"),
        ("--model.lora_rank=2", "adapters need"),
        ("--trainer.num_nodes=2 --model.mini_batches=1", "cannot find each other"),
        ("--model.mini_batches=2 --model.mini_batch_responses=1", "mini_batches has no effect"),
        ("--model.gamma=0.5", "1.6% of its score"),
        ("--model.lr_warmup_iterations=2", "Shorten the warm-up"),
        ("--data.val_files=null", "Without data.val_files"),
        ("--data.chat=false", "go in as plain text"),
        ("--data.samples_per_prompt=2 --data.temperature=0.1", "differ little"),
        ("--data.rewards=length", "Every reward is a penalty"),
        ("--data.rewards=mine.py:first_word", "failed on an empty response"),
        ("--trainer.callbacks+=EarlyStop --trainer.callbacks.when=kl/ref>0.03", "healthy runs pass"),
        ("--trainer.callbacks+=DualClip --model.mini_batches=1", "does nothing with one update"),
        ("--trainer.callbacks+=AdaptiveKL --trainer.callbacks.rule=verl", "verl's rule can move"),
        ("--device_memory=80 --trainer.precision=32-true", "bf16-mixed"),
        ("--trainer.default_root_dir=mine.py/run", "could not write its run folder"),
    ],
)
def test_a_misleading_setting_gets_one_warning(check, flags, warning):
    status, _, err = check("--model.actor_lr=1e-6", "--data.chat=true", *flags.split())
    assert status == 0 and err.count("warning: ") == 1 and warning in err


def test_it_warns_of_a_run_folder_that_fit_would_refuse(check):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("mine")
    again, resumed = (check("--trainer.default_root_dir=run", *flags)[2] for flags in ([], ["--ckpt_path=last"]))
    assert "holds an earlier run" in again and "run folder" not in resumed


def test_a_laptop_can_plan_for_gpus_that_it_lacks(check, monkeypatch):
    monkeypatch.setattr("lit_rlhf.engines.vllm_options.find_spec", lambda _: None)
    gpus = ["--trainer.accelerator=cuda", "--trainer.devices=8", "--trainer.num_nodes=2", "--data.engine=VLLMEngine"]

    status, out, _ = check(*gpus, "--device_memory=80")

    assert status == 0 and "each of 16 GPUs" in out and re.search(r"vLLM +72.0 GiB *\n", out)


def test_fit_refuses_a_hopeless_model_before_it_loads(check, no_weights):
    status, _, err = check("--model.policy=huge", name="fit")
    assert status == 2 and "GiB of memory" in err and not Path("runs").exists()


def test_an_estimate_alone_does_not_stop_fit(check, monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda _: Machine(None, host=1, is_here=True))
    status, _, err = check(name="fit")
    assert status == 0 and "warning: Training needs about" in err


def test_the_dry_run_leaves_the_run_folder_alone(check, caplog):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("mine")
    before = set(Path().rglob("*"))
    flags = ["--trainer.default_root_dir=run", "--data.mask_truncated=true", "--model.critic_warmup_iterations=1"]

    status, out, err = check("--run", *flags, "-c", ROOT / "callbacks/recommended.yaml", "--trainer.logger=true")

    assert status == 0 and "dry_run/iteration" not in err + caplog.text, err
    assert set(Path().rglob("*")) == before and Path("run/metrics.csv").read_text() == "mine"
    engine_kls = re.findall(r"responses of 6 tokens, kl/engine (\S+)\.\n", out)
    assert len(engine_kls) == 2 and max(map(float, engine_kls)) < 1e-6 and "Peak memory" in out


@pytest.mark.parametrize(
    ("flags", "broken", "cause"),
    [
        ("--model.actor_lr=0", None, "left the weights as they were"),
        ("--model.algorithm=grpo", "restore", "did not bring back the starting weights"),
        ("--trainer.callbacks+=Warn --trainer.callbacks.when=response/turns>1", None, "never logged"),
    ],
)
def test_the_dry_run_finds_what_only_running_shows(check, monkeypatch, flags, broken, cause):
    if broken:
        monkeypatch.setattr(SnapshotStore, broken, lambda *_: None)
    status, _, err = check("--run", *flags.split())
    assert status == 2 and cause in err and not list(Path().glob(".dry-run*"))


def test_the_dry_run_holds_one_set_of_models_and_measures_an_engine_before_it_rests(check, monkeypatch):
    loaded, alive, events, load = [], [], [], RLHFModule.configure_model

    def note_and_load(module):
        alive.extend(earlier() is not None for earlier in loaded)
        loaded.append(weakref.ref(module))
        load(module)

    monkeypatch.setattr(RLHFModule, "configure_model", note_and_load)
    monkeypatch.setattr(DryRunMonitor, "_poll", lambda *_: None)  # as on a GPU
    monkeypatch.setattr(DryRunMonitor, "_measure", lambda _: events.append("measure"))
    monkeypatch.setattr(TorchEngine, "rest", lambda _: events.append("rest"))

    assert check("--run")[0] == 0 and alive == [False]
    assert "rest" in events and all(before == "measure" for before, now in pairwise(["", *events]) if now == "rest")


def test_the_dry_run_runs_on_two_ranks(config, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = ["check", "--run", "-c", config, "--trainer.devices=2", "--trainer.accelerator=cpu"]

    done = subprocess.run([sys.executable, "-m", "lit_rlhf", *arguments], capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(text) for text in ("2 ranks on the CPU", "Iteration 2", "Found nothing")] == [1, 1, 1]
    assert [path.name for path in Path().iterdir()] == [config]
