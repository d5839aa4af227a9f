"""A run's config names the user's own modules, and is used from another working folder."""

import sys
from pathlib import Path

import pytest
import yaml

from tests.tiny import read_metrics

OWN = """from lit_rlhf.callbacks import Warn
from lit_rlhf.rewards import Reward

class Mine(Warn):
    pass

class Length(Reward):
    def __init__(self):
        super().__init__("own")

    def __call__(self, samples):
        return [len(sample.response) for sample in samples]

def length(response):
    return len(response)
"""
CALLBACK = '--trainer.callbacks+={"class_path": "own_parts.Mine", "init_args": {"when": ["step > 99"]}}'


@pytest.fixture
def anew(config, command, monkeypatch):
    """Runs the command in a folder, with nothing left of what an earlier one imported."""
    Path("own_parts.py").write_text(OWN)
    path = [place for place in sys.path if place]

    def run(folder, *arguments):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "path", list(path))
        try:
            return command(*arguments)
        finally:
            sys.modules.pop("own_parts", None)

    return run


def test_it_finds_them_where_the_run_began(anew, config, tmp_path):
    own = [CALLBACK, "--data.rewards=[own_parts.Length, own_parts.length]"]
    saved = tmp_path / "run/config.yaml"
    assert anew(tmp_path, "fit", "-c", config, *own, "--trainer.default_root_dir=run")[0] == 0

    for steps in (3, 4):  # the second reads the config that the first wrote
        resume = ["fit", "-c", saved, "--ckpt_path=last", f"--trainer.max_steps={steps}"]
        assert anew(tmp_path / f"elsewhere{steps}", *resume)[0] == 0
    assert [row["step"] for row in read_metrics(saved.parent) if row["reward/own"]] == ["1", "2", "3", "4"]
    assert anew(tmp_path / "elsewhere", "replay", saved.parent, "-c", saved)[0] == 0


@pytest.mark.parametrize(
    "part",
    [
        {"trainer": {"callbacks": [{"class_path": "own_parts.Mine", "init_args": {"when": ["step > 99"]}}]}},
        {"data": {"rewards": [{"class_path": "own_parts.Length"}]}},
        {"data": {"rewards": ["own_parts.length"]}},
        {"data": {"rewards": ["own_parts:length"]}},
    ],
)
def test_a_config_that_does_not_say_where_they_are_gets_the_way_to(anew, config, tmp_path, part):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(part))
    check = ["check", "-c", tmp_path / config, "-c", tmp_path / "own.yaml"]

    status, _, errors = anew(tmp_path / "elsewhere", *check)
    assert status == 2 and errors.count("\n") == 1 and len(errors) < 200
    assert "No module named 'own_parts'. Install it, or name the folder that holds it with --import_from" in errors
    assert anew(tmp_path / "elsewhere", *check, "--import_from", "..")[0] == 0
