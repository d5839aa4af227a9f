import inspect
import re
import subprocess
import sys
from pathlib import Path

import docstring_parser
import pytest

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.cli import COMMANDS, classes, options
from lit_rlhf.cli.configured import ConfiguredRun


def our_classes():
    kinds = {kind for base in classes._BASES.values() for kind in classes._descendants(base)}
    configurable = [
        kind
        for kind in kinds
        if kind.__module__.startswith(("lit_rlhf.callbacks.", "lit_rlhf.conditions.", "lit_rlhf.rewards."))
        or kind.__name__.endswith(("Engine", "ShardedStrategy"))
    ]
    ours = [kind for kind in configurable if kind.__module__.startswith("lit_rlhf.") and kind.__name__[0] != "_"]
    return [RLHFModule, RolloutDataModule, *(kind for kind in ours if not inspect.isabstract(kind))]


def test_every_argument_of_every_class_has_help():
    lacking = []
    for kind in our_classes():
        docs = [docstring_parser.google.parse(inspect.cleandoc(base.__doc__ or "")) for base in kind.__mro__]
        described = {entry.arg_name for doc in docs for entry in doc.params if entry.description}
        lacking += [f"{kind.__name__}.{name}" for name in classes._parameters(kind) if name not in described]
    assert len(our_classes()) > 30 and lacking == []


def test_the_quick_help_agrees_with_the_parser(command, config):
    defaults = ConfiguredRun("fit", ["-c", config]).parser.get_defaults()
    listed = [*options.class_options("model"), *options.class_options("data"), *options.RUN_OPTIONS]

    ours = {name for name in defaults.keys() if not name.startswith("trainer.")}  # noqa: SIM118  (the flat keys)
    assert set(re.findall(r"(?m)^  --([\w.]+)", command("fit", "--help")[1])) >= ours
    for name, default, text in (*listed, *options.TRAINER_OPTIONS):
        assert text and name.rstrip("+") in defaults
        if default is not None and name != "trainer.precision":
            assert defaults[name] in (default, list(default) if isinstance(default, tuple) else default), name
    assert RLHFTrainer(accelerator="cpu").precision == "32-true"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_for_each_flag(command, capsys, name):
    try:
        out = command(name, "--help")[1]
    except SystemExit:
        out = capsys.readouterr().out
    assert out.startswith(f"usage: lit-rlhf {name}")
    assert re.findall(r"(?m)^  (-\S+(?: \S+)*)\n(?!    )", out) == []


def test_the_helps_that_it_points_to_exist(command, capsys):
    for line in re.findall(r"lit-rlhf (fit --\S*help\S*(?: \w+)?)$", command("fit", "--help")[1], re.MULTILINE):
        with pytest.raises(SystemExit) as ending:
            command(*line.split())
        assert not ending.value.code and capsys.readouterr().out.count("\n  --") > 4


def test_help_imports_no_torch():
    calls = "main(['--help']); main(['fit', '--help']); main(['check', '-c', 'a', '-h'])"
    code = f"import sys; from lit_rlhf.cli import main; {calls}; sys.exit('torch' in sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "validate" in out and "--model.actor_lr" in out and "--device_memory" in out


def test_rewards_go_by_the_names_that_score_has(config):
    Path("mine.py").write_text("def score(response): return 1")
    Path("short.yaml").write_text("data:\n  rewards: [gsm8k, mine.py:score]\n  val_rewards: exact_match")
    nested = "{class_path: by_source, init_args: {sources: {a: math}, default: mine.py:score}}"
    Path("long.yaml").write_text(f"data:\n  rewards+: [{{class_path: length, init_args: {{weight: 3}}}}, {nested}]")

    def names(*flags):
        data = ConfiguredRun("fit", ["-c", config, *flags]).datamodule
        return [reward.name for reward in dict.fromkeys([*data.mix.rewards, *data.val_mix.rewards])]

    assert names("-c", "short.yaml") == ["gsm8k", "score_part", "exact_match"]
    assert names("-c", "long.yaml") == ["share_of_a", "length", "by_source"]
    assert names("--data.rewards", "mine.py:score") == ["score_part"]
    assert names("--data.rewards=[math,mine.py:score]", "--data.rewards+=length") == ["math", "score_part", "length"]
    assert names("--data.rewards+", "gsm8k", "--data.rewards.name=mine") == ["share_of_a", "mine"]


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        ("chek", "check"),
        ("fit --data.rewards gsm8", "gsm8k"),
        ("fit --data.rewards GSM8kReward", "GSM8KReward"),
        ("fit --data.engine TorchEngin", "TorchEngine"),
        ("fit --data.engine TorchEngine --data.engine.batch_respones 3", "batch_responses"),
        ("fit --trainer.callbacks+ Rolback", "Rollback"),
        ("fit --trainer.callbacks+=DualClip --trainer.callbacks.init_args.bond=3", "bound"),
        ("fit --trainer.strategy ShardedStrategy --trainer.strategy.cpu_ofload true", "cpu_offload"),
        ("fit --max_steps 3", "trainer.max_steps"),
        ("fit --data.engine vllm", "VLLMEngine"),
        ("fit --trainer.logger wandb", "WandbLogger"),
        ("fit --trainer.logger+ TensorboardLogger", "TensorBoardLogger"),
        ("fit --trainer.logger WandbLogger --trainer.logger.projcet x", "project"),
        ("report run --ouput page.html", "--output"),
        ("replay run --max_stpes=3", "--max_steps"),
    ],
)
@pytest.mark.filterwarnings("ignore:The .* attribute with value")  # as wandb 0.22 is imported
def test_a_misspelt_name_gets_the_nearest(command, config, arguments, nearest):
    status, _, err = command(*arguments.split(), "-c", config)
    assert status == 2 and err.count("\n") == 1 and f"Did you mean {nearest!r}?" in err


def test_a_misspelt_name_in_a_config_gets_the_nearest(command, config):
    Path("more.yaml").write_text("trainer: {logger: wandb}")
    assert "Did you mean 'WandbLogger'?" in command("fit", "-c", config, "-c", "more.yaml")[2]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("", "Give a --config"),
        ("tiny.yaml", "Put --config before"),
        ("-c tiny.yaml data.train_batch_size=8", "lit-rlhf from-verl"),
        ("-c tiny.yaml --trainer.max_steps many", "Expected an int."),
    ],
)
def test_a_habit_from_another_tool_gets_ours(command, config, arguments, hint):
    status, _, err = command("fit", *arguments.split())
    assert status == 2 and err.count("\n") == 1 and hint in err
