"""Keys stay out of every output, a model's own code stays unrun, and an empty run is a sound one."""

import json
import math
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.tiny import EOS, ROOT, read_jsonl, read_metrics, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*validation prompts are training prompts too")

IN_CONFIG, IN_ENVIRONMENT = "sk-config-0123456789", "sk-environment-0123456789"
TELLS_ALL = """
import os

def score(response, api_key):
    raise PermissionError(f"refused {api_key} and {os.environ['OPENAI_API_KEY']}")
"""


@pytest.fixture
def keyed(config, monkeypatch):
    """Flags for a reward that quotes both of its keys as it fails."""
    monkeypatch.setenv("OPENAI_API_KEY", IN_ENVIRONMENT)
    Path("mine.py").write_text(TELLS_ALL)
    reward = {"class_path": "mine.py:score", "init_args": {"kwargs": {"api_key": IN_CONFIG}, "weight": 0}}
    return ["-c", config, f"--data.rewards+={json.dumps(reward)}"]


@pytest.mark.parametrize("name", ["fit", "check"])
def test_a_rewards_error_shows_no_key_and_no_file_holds_one(command, keyed, name):
    status, out, err = command(name, *keyed, "--trainer.default_root_dir=run")
    written = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    assert status == 2 and "refused *** and $OPENAI_API_KEY" in err
    assert name == "check" or b"refused ***" in written
    assert not any(key.encode() in written + (out + err).encode() for key in (IN_CONFIG, IN_ENVIRONMENT))


def test_score_shows_no_key(command, keyed):
    file, kwargs = write_jsonl(Path("a.jsonl"), [{"response": "a"}]), json.dumps({"api_key": "sk-score-0123456789"})
    _, out, err = command("score", "--reward=mine.py:score", f"--kwargs={kwargs}", file)
    assert all("refused *** and $OPENAI_API_KEY" in stream for stream in (out, err))


def test_print_config_shows_no_key(command, keyed, capsys):
    with pytest.raises(SystemExit):
        command("fit", *keyed, "--print_config")
    assert "api_key: null" in (out := capsys.readouterr().out) and IN_CONFIG not in out


def test_a_wrong_value_is_quoted_without_its_key(command, config):
    status, _, err = command("fit", "-c", config, '--data.rewards.kwargs=[{"api_key": "sk-12"}]')
    assert status == 2 and "api_key" in err and "sk-12" not in err


@pytest.mark.parametrize(
    "flags",
    [
        ["fit", "--model.policy=own"],
        ["fit", "--model.critic=own"],
        ["fit", "--data.rewards=classifier", "--data.rewards.model=own"],
        ["check", "--model.policy=own"],
    ],
)
def test_a_models_own_code_is_not_run_unasked(command, config, tiny, flags):
    folder = shutil.copytree(tiny(), Path("own"))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    (folder / "own.py").write_text("open('ran', 'w').close()")

    status, _, err = command(*flags, "-c", config)
    assert status == 2 and "custom code" in err and not Path("ran").exists()


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_policy_that_says_nothing_trains_with_finite_metrics(command, config, tiny, algorithm):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.transformer.ln_f.weight.data.zero_()
    model.transformer.ln_f.bias.data = 1000 * model.transformer.wte.weight.data[EOS]
    model.save_pretrained(shutil.copytree(tiny(), "mute"))
    flags = ["--model.policy=mute", f"--model.algorithm={algorithm}", "--trainer.default_root_dir=run"]

    assert command("fit", "-c", config, "-c", ROOT / "callbacks/recommended.yaml", *flags)[0] == 0
    assert {row["response"] for row in read_jsonl("run/rollouts/step_000002.jsonl")} == {""}
    assert all(math.isfinite(float(cell)) for row in read_metrics("run") for cell in row.values() if cell)


@pytest.mark.parametrize("name", ["x" * 300, "~no_such_user/a.csv"], ids=["too_long", "unknown_user"])
@pytest.mark.parametrize(
    "arguments",
    [
        "fit -c tiny.yaml --ckpt_path",
        "fit -c tiny.yaml --data.train_files",
        "fit -c tiny.yaml --trainer.default_root_dir",
        "export run",
        "report",
        "score --reward gsm8k",
    ],
)
def test_a_name_that_no_file_can_have_gets_one_line(command, config, arguments, name):
    status, _, err = command(*arguments.split(), name)
    assert status == 2 and err.count("\n") == 1 and name in err
