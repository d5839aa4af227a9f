"""What a release offered goes on working. `python -m tests.test_promises` records new names."""

import importlib
import inspect
import shutil

import torch
from transformers import AutoModelForCausalLM

from lit_rlhf.cli import COMMANDS, main
from lit_rlhf.cli.options import CHECK_OPTIONS, RUN_OPTIONS
from tests.tiny import ROOT, read_jsonl, read_metrics

RECORD = ROOT / "tests/data/public_names.txt"
PACKAGES = ["lit_rlhf", *(f"lit_rlhf.{name}" for name in ("callbacks", "conditions", "engines", "rewards"))]


# What the docs tell users to import or to expect as an argument, beside each package's `__all__`.
ELSEWHERE = {
    "lit_rlhf.algorithms.advantages": ["Episodes"],
    "lit_rlhf.algorithms.losses": ["Clip", "Tokens"],
    "lit_rlhf.callbacks.base": ["CoefficientCallback"],  # for `attribute`, which several callbacks pass on to it
    "lit_rlhf.checks.memory": ["estimate_memory"],
    "lit_rlhf.checks.setup": ["GIB", "Machine"],
    "lit_rlhf.rollout": ["Prompt", "Sample"],
}


def offered():
    """An argument that may be given by place is recorded with it. The model's and data's are the config keys too."""
    yield from (f"command {name}" for name in COMMANDS)
    yield from (f"option --{option.name}" for option in (*RUN_OPTIONS, *CHECK_OPTIONS))
    yield from (f"reward {name}" for name in importlib.import_module("lit_rlhf.rewards").SHORT_NAMES)
    for package in map(importlib.import_module, [*PACKAGES, *ELSEWHERE]):
        for name in ELSEWHERE.get(package.__name__) or package.__all__:
            yield (path := f"{package.__name__}.{name}")
            value = getattr(package, name)
            function = value.__init__ if inspect.isclass(value) else value
            arguments = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
            for place, each in enumerate(each for each in arguments if each.name != "self"):
                if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                    yield f"{path}({each.name}{f' at {place}' * (each.kind != each.KEYWORD_ONLY)})"


def test_every_recorded_name_is_still_offered_and_every_new_one_is_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), set(offered())
    assert recorded - now == set()
    assert now - recorded == set(), "Run python -m tests.test_promises"


def test_a_run_stored_in_format_1_exports_reports_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "stored"))
    before, events = read_metrics("run"), read_jsonl("run/events.jsonl")

    assert main(["export", "run/checkpoints/step_000003", "exported"]) == main(["report", "run"]) == 0
    exported, stored = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("exported", "run/policy"))
    torch.testing.assert_close(exported, stored, atol=0, rtol=0)

    place = ["--trainer.default_root_dir=run", "--ckpt_path=last"]
    assert main(["fit", "--config=run/config.yaml", *place, "--trainer.max_steps=4"]) == 0
    *old, new = read_metrics("run")
    assert [{name: row[name] for name in before[0]} for row in old] == before
    assert read_jsonl("run/events.jsonl")[: len(events)] == events != []
    assert float(new["kl/ref"]) != 0 and float(new["actor/lr"]) < 0.01  # the weights, and the callbacks' cuts


if __name__ == "__main__":
    names = {*(RECORD.read_text().splitlines() if RECORD.exists() else ()), *offered()}
    RECORD.write_text("".join(f"{name}\n" for name in sorted(names)))
