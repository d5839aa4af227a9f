"""The commands of the README and the guides run, and the manual's links and options exist."""

import gzip
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.trainer.connectors.data_connector import warning_cache
from transformers import AutoModelForSequenceClassification

from lit_rlhf.cli import main
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.watch import ALARM
from lit_rlhf.tasks import TASKS
from tests.callbacks.plain import fit_plain, plain_module
from tests.sampling.test_training_with_tools import chooser
from tests.tasks.tasks import TaskRun, rows
from tests.tiny import ROOT, Gradients, build_model, read_jsonl, read_metrics

PAGES = [ROOT / "README.md", ROOT / "callbacks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
SOURCES = (".py", ".sh", ".yaml", ".md")
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
HERE_FILE = re.compile(r"cat > ?(\S+) << ?['\"]?(\w+)['\"]?\n(.*?)^\2$", re.MULTILINE | re.DOTALL)
POLICY = re.compile(r"""(?:policy[:= ] ?|RLHFModule\()["']?([\w-]+/[\w.-]+)""")
SCORER = re.compile(r"""(?:\bmodel[:=] ?|ClassifierReward\()["']?([\w-]+/[\w.-]+)""")
NAMED_FILE = re.compile(r"# (\w+\.(?:py|yaml))\n")
SMALL_RUN = ["--trainer.max_steps=1", "--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.num_nodes=1"]
SMALL_RUN += ["--trainer.limit_val_batches=1"]
SMALL_ROLLOUT = ["--data.prompts_per_iteration=2", "--data.max_new_tokens=4", "--data.engine=TorchEngine"]
SUPERVISED = re.compile(r"configs/(sft|reward|dpo)\.yaml")
OWN_TASK = r"""
```python
def is_right(response, ground_truth):
    return float(ground_truth in response.split())
```

```sh
lit-rlhf init mine && cd mine  # a comment
cat > sums.csv <<EOF
Question,Answer
What is 2 + 3?,5
What is 7 + 8?,15
EOF
lit-rlhf check --config configs/gsm8k_grpo.yaml --data.train_files sums.csv --data.rewards mine.py:is_right
lit-rlhf fit --config configs/gsm8k_grpo.yaml --data.train_files sums.csv --data.val_files null \
  --data.rewards mine.py:is_right
lit-rlhf report runs/NAME --output page.html
```
"""


def blocks(text, *languages):
    return [body for language, body in BLOCK.findall(text) if language in languages]


class Reader:
    """Types what a page shows, in the working folder. Tiny models lie there under the hub's names, and so win."""

    def __init__(self, text, models, capsys):
        self.text, self.capsys, self.commands = text, capsys, []
        scorer = {"auto_class": AutoModelForSequenceClassification, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
        self.models = {
            POLICY: build_model(models / "policy", n_positions=512),
            SCORER: build_model(models / "scorer", n_positions=512, **scorer),
        }

    def follow(self):
        main(["init"])  # as in a checkout
        for language, body in BLOCK.findall(self.text):
            if named := NAMED_FILE.match(body):
                Path(named[1]).write_text(body)
            elif language in ("sh", "bash") and not body.startswith("# Needs GPUs"):
                for at, piece in enumerate(pieces := HERE_FILE.split(body)):
                    if at % 4 == 0:
                        self._type(piece)
                    elif at % 4 == 3:
                        Path(pieces[at - 2]).write_text(piece)

    def swap_models(self):
        text = self.text + "".join(config.read_text() for config in Path().rglob("*.yaml"))
        for pattern, folder in self.models.items():
            for name in map(Path, pattern.findall(text)):
                if name.parts[0] != "runs" and not name.exists():
                    name.parent.mkdir(exist_ok=True)
                    name.symlink_to(folder)

    def _type(self, script):
        script = script.replace("make quickstart", self._recipe("quickstart")).replace("\\\n", " ")
        for command in re.split(r"\n|&&", re.sub(r"(^|\s)#.*", "", script)):
            program, *arguments = shlex.split(command) or [""]
            if program == "cd" and Path(arguments[0]).is_dir():  # a clone is not made
                os.chdir(arguments[0])
            elif program == "python" and Path(arguments[0]).is_file():
                runpy.run_path(arguments[0])
            elif Path(program).name == "lit-rlhf":
                self._run(arguments)

    def _run(self, arguments):
        self.commands.append(arguments[0])
        output = arguments.pop() if arguments[-2:-1] == [">"] else None
        arguments = [self._real(word, arguments) for word in arguments if word != ">"]
        self.swap_models()
        self.capsys.readouterr()
        small = SMALL_RUN + SMALL_ROLLOUT * (not SUPERVISED.search(" ".join(arguments)))
        try:
            status = main(arguments + small * (arguments[0] in ("fit", "check", "validate")))
        except SystemExit as ending:  # after a help
            status = ending.code
        out, err = self.capsys.readouterr()
        assert (status or 0) == (ALARM if arguments[0] == "watch" else 0), f"lit-rlhf {shlex.join(arguments)}\n{err}"
        assert "You have overridden" not in err
        if output:
            Path(output).write_text(out)

    def _real(self, word, arguments):
        """Writes the file that a word names, from the page. A made-up run's name stands for the newest run."""
        file, _, function = word.rpartition("=")[2].partition(":")
        path = Path(file)
        if path.parts[:1] == ("runs",):
            is_new = arguments[0] != "validate" and "default_root_dir" in " ".join(arguments)
            if is_new or Path(*path.parts[:2]).exists():
                return word
            return word.replace(file, str(Path(max(Path("runs").iterdir(), key=os.path.getmtime), *path.parts[2:])))
        if path.suffix in (".py", ".csv", ".jsonl", ".yaml") and not path.exists() and len(path.parts) == 1:
            language = {".py": "python"}.get(path.suffix, path.suffix[1:])
            shown = [body for body in blocks(self.text, language) if not function or f"def {function}(" in body]
            if path.suffix == ".csv":
                shown.append("prompt,answer\na b,1\nc d,2\n")
            assert shown, f"The page has no ```{language} block for {word}."
            path.write_text(next((body for body in shown if file in body), shown[0]))
        if path.suffix == ".log":
            path.write_bytes(gzip.decompress((ROOT / "tests/data/trl/ruined.log.gz").read_bytes()))
        return word

    def _recipe(self, target):
        return re.search(rf"^{target}:.*\n\t((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a model that was not swapped fails
    warning_cache.clear()  # Lightning gives each of its warnings once in a process
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return lambda text: Reader(text, tmp_path, capsys)


def test_the_readmes_commands_run(reader):
    (readme := reader(PAGES[0].read_text())).follow()
    assert "fit" in readme.commands and list(Path().glob("runs/*/policy/config.json"))


def test_the_readmes_python_runs_and_its_callbacks_guard_a_plain_module(reader):
    readme, names = reader(PAGES[0].read_text()), {}
    readme.swap_models()
    for code in blocks(readme.text, "python"):
        exec(code, names)

    fit_plain("plain", module := plain_module(), names["callbacks"])
    assert module.beta != plain_module().beta


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_can_be_followed(reader, guide, tmp_path):
    page = reader(guide.read_text())
    if guide.stem == "agent":  # its chat template must be able to show a tool's result
        page.models[POLICY] = chooser(tmp_path / "chooser", ["The answer is 408."])
    page.follow()
    assert list(Path().glob("runs/*/events.jsonl"))


def test_ones_own_csv_and_reward_function_train(reader):
    (page := reader(OWN_TASK)).follow()

    (run,) = Path("runs").iterdir()
    assert page.commands == ["init", "check", "fit", "report"] and Path("page.html").exists()
    assert "reward/is_right" in (run / "metrics.csv").read_text()


def test_the_contributors_four_files_train_together(reader, monkeypatch):
    page = reader((ROOT / "docs/contributing.md").read_text())
    for code in blocks(page.text, "python"):
        Path(code.split()[1]).write_text(code)
    monkeypatch.setattr(sys.modules[__name__], "SMALL_RUN", ["--trainer.max_steps=2", "--trainer.accelerator=cpu"])
    monkeypatch.setattr(sys.modules[__name__], "SMALL_ROLLOUT", [])
    page.follow()

    (run,) = Path("runs").iterdir()
    last = read_metrics(run)[-1]
    assert float(last["kl/engine"]) < 1e-8 and float(last["kl/ref"]) != 0 and last["reward/brevity"]
    assert read_jsonl(run / "events.jsonl")[0]["callback"] == "TightenClipping"
    assert "plain.PlainEngine" in (run / "config.yaml").read_text()


def test_the_contributors_task_weights_each_rows_gradient(tmp_path, tiny):
    names = {"__name__": __name__}
    exec(blocks((ROOT / "docs/contributing.md").read_text(), "python")[-1], names)
    first, second = rows("sft", 2)

    def gradient(*qualities):
        data = {"train_files": [row | quality for row, quality in zip((first, second), qualities, strict=True)]}
        model, seen = {"max_grad_norm": None, "micro_batch_tokens": 4}, Gradients()
        TaskRun("sft", tmp_path / str(qualities), tiny(), model, data, [seen], kind=names["WeightedSFT"], max_steps=1)
        return torch.cat([each.flatten() for each in seen.updates[0].values()])

    of_first, of_second = gradient({}, {"quality": 0}), gradient({"quality": False}, {"quality": "true"})
    assert of_first.any() and of_second.any()
    torch.testing.assert_close(gradient({"quality": 2}, {"quality": "-0.5"}), 2 * of_first - 0.5 * of_second)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_block_of_code_is_closed_and_no_section_comes_twice(page):
    prose = BLOCK.sub("", page.read_text())
    sections = re.findall(r"^## .+", prose, re.MULTILINE)
    assert not re.search(r"^ *```", prose, re.MULTILINE) and len(sections) == len(set(sections))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"""(?:\]\(|\b(?:src|href)=")(?!\w+:)([^\s)"]+)""", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_page_that_the_code_names_exists():
    folders = ("lit_rlhf", "benchmarks", "callbacks", "configs", "examples", "scripts")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in SOURCES]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/]+\.md", file.read_text())}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_links_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\(([\w/]+\.md)", PAGES[0].read_text())}
    assert set(PAGES[1:]) - linked == set()


def test_every_option_that_the_manual_names_exists(tiny):
    parsers = [ConfiguredRun("fit", [f"--model.policy={tiny()}", f"--task={task}"]).parser for task in TASKS]
    known = {".".join(key.split(".")[:2]) for each in parsers for key in each.get_defaults().keys()}  # noqa: SIM118
    flag, key = r"--((?:model|data|trainer)\.[a-z]\w*)", r"`((?:model|data)\.(?!safetensors)[a-z]\w*)"
    searches = [(page, flag) for page in PAGES] + [(page, key) for page in PAGES if "verl" not in page.name]
    named = {(page.name, name) for page, pattern in searches for name in re.findall(pattern, page.read_text())}

    assert len(named) > 30 and {(page, name) for page, name in named if name not in known} == set()
