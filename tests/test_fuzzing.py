"""Damaged input gives a sound result or a `UsageError`. FUZZ_SEED and FUZZ_SCALE give other cases, and more."""

import gzip
import io
import json
import os
import random
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import torch
import yaml
from torch.distributed.checkpoint import FileSystemWriter

from lit_rlhf.cli import from_verl, prompts
from lit_rlhf.cli.configs import read_configs
from lit_rlhf.conditions.parsing import parse_conditions
from lit_rlhf.errors import UsageError
from lit_rlhf.history.config import flatten, parse_config, without_secrets
from lit_rlhf.history.reading import read_history
from lit_rlhf.history.responses import select_responses
from lit_rlhf.history.run import read_run
from lit_rlhf.parallel.checkpoints import read_trainer_state
from lit_rlhf.parallel.storage import load_tensors, read_tensors, write_tensors
from lit_rlhf.parallel.untrusted import TensorReader
from lit_rlhf.report.words import ending
from lit_rlhf.rewards import ExactMatchReward, GSM8KReward
from lit_rlhf.rewards.graders.answers import LONGEST_ANSWER, final_readings
from lit_rlhf.rewards.graders.equality import plainly_same
from lit_rlhf.rewards.graders.latex import tidy
from lit_rlhf.verl.defaults import DEFAULTS

ROOT = Path(__file__).parents[1]
ANYWHERE = [*"\"'\\[]{}(),;:=#|\t\n\r\0 -.0é\xa0²٣\ufeff\u2028", "9" * 400, "9" * 5000, "1e999", "nan", "-1", "null"]
YAML = [
    "!!int ",
    "!!bool ",
    "!!float ",
    "!!timestamp ",
    "!!set ",
    "!!binary ",
    "&a ",
    "*a",
    "<<: ",
    "? ",
    "- ",
    "---\n",
]
SHELL = ["$", "${", "$((", "))", "$(", "`", "${A", "${A:", "${A//", "${A##", "${#A}", "${A[", '"$@"', "${1", "$A"]
SHELL += ["A=$A$A", "A=(", "&&", "||", ";;", "<<", "<<E", "[[", "]]", "=~", "!", "**", "/", "%", "?", "f()", "f"]
SHELL += ["if", "then", "fi", "for", "in", "do", "done", "while", "case", "esac", "eval", "shift", "unset"]
VALUES = ["0", "-1", "1e99", "9" * 400 + ".0", "0.5", "true", "null", "x", "''", "[]", "[[1]]", "{a:1}", "${data.seed}"]
MATHS = [r"\boxed", r"\boxed{", r"\frac", r"\frac{", r"\sqrt", r"\text{", r"\overline{", r"\begin{pmatrix}", r"\pm"]
MATHS += [r"\%", r"\(", r"\)", r"\\", "$", "$$", "**", "^", "_", "/0", "=", "1", "1,000", "0.", "x", "million", "or"]
MATHS += ["####", "Answer:", "<answer>", "</answer>", "</think>"]

CHAT = {"prompt": [{"role": "user", "content": "Café?"}], "reward_model": {"ground_truth": "7"}, "data_source": "a"}
TEXT = {"question": "1 + 1?\nSay it.", "answer": "So 2. #### 2"}
PROMPT_FILES = {
    "a.jsonl": f"{json.dumps(CHAT)}\n{json.dumps(TEXT)}\n",
    "a.json": json.dumps([CHAT, TEXT], indent=1),
    "a.csv": f'Title\nprompt,reward_model\n"{CHAT["prompt"]}","{CHAT["reward_model"]}"\n"a, ""b""",{{}}\n',
    "a.tsv": 'question\tanswer\n"a\t1,5\nb\xa0c\t2\n',
    "a.txt": "One\n\nTwo\xa0\n",
}
RUN_FILES = {
    "metrics.csv": "step,reward/score,kl/ref,val/score\n0,,,0.1\n1,0.5,1e-3,\n2,0.6,0.02,0.3\n",
    "events.jsonl": '{"step": 2, "callback": "Rollback", "action": "stop", "reason": "the weights of step 1"}\n',
    "status.json": '{"state": "running", "planned": 4, "error": "", "pid": 12}\n',
    "config.yaml": "model:\n  policy: a\ndata:\n  rewards:\n  - {class_path: A, init_args: {api_key: b}}\n",
    "rollouts/step_000001.jsonl": '{"step": 1, "prompt": [{"role": "a"}], "response": "b", "score": 1, "part": 2}\n',
}
VERL_LOG = "(pid=7) step:1 - critic/kl:0.002 - actor/ppo_kl:np.float64(1e-02)\nstep:2 - val-core/a/acc/mean@1:0.5\n"
SCRIPT = """A=${A:-a/b.c}; n=$((2 * 4)); f() { [[ $1 =~ ^a ]] && B+=(data.seed=$n); }
for x in $A "$@"; do case $x in a*) f ${x%.*};; esac; done
python -m verl.trainer.main_ppo model.path=${A//b/c} data.train_files="['$A', b]" rollout.n=${n:0:1} "${B[@]}"
"""


def damaged(rng, text, words=()):
    """With a few pieces cut out, put in or repeated."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 3, 10, 40])
        word = rng.choice(words if words and rng.random() < 0.6 else ANYWHERE)
        repeated = (rng.choice([word, text[start:end]]) * rng.choice([2, 30, 2000]))[:6000]
        text = text[:start] + rng.choice(["", word, word, f" {word} ", repeated]) + text[end:]
    return text


def flipped(rng, data):
    """With a few bytes changed, or cut short."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3) if data else 0):
        data[rng.randrange(len(data))] ^= rng.choice([1, 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


def saved(rng, path, text, words=()):
    encoding = rng.choice(["utf-8"] * 8 + ["utf-16", "cp1252"])
    data = damaged(rng, text, words).encode(encoding, "replace")
    path.write_bytes(flipped(rng, data) if rng.random() < 0.1 else data)
    return path


def printed(command, *arguments):
    with redirect_stdout(io.StringIO()) as output:
        command.run([str(argument) for argument in arguments])
    return output.getvalue()


def assert_prints_prompts(path):
    rows = [json.loads(line) for line in printed(prompts, path).splitlines()]
    assert rows and all(row["prompt"] and "ground_truth" in row for row in rows)


def prompt_file(rng, folder):
    name, text = rng.choice(list(PROMPT_FILES.items()))
    assert_prints_prompts(saved(rng, folder / name, text, ["{(1,):2}", "{1}", "\\ud800", "//", "```", "prompt"]))


def binary_prompt_file(rng, folder):
    path = folder / rng.choice(["a.parquet", "a.jsonl.gz"])
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(PROMPT_FILES["a.jsonl"].encode(), mtime=0))
    else:
        table = pyarrow.Table.from_pylist([CHAT] * 2).append_column("day", pyarrow.array([1, 2], pyarrow.date32()))
        pyarrow.parquet.write_table(table, path, compression="none", store_schema=False)
    path.write_bytes(flipped(rng, path.read_bytes()))
    assert_prints_prompts(path)


def launch_script(rng, folder):
    assert "model" in yaml.safe_load(printed(from_verl, saved(rng, folder / "run.sh", SCRIPT, SHELL)))


def verl_keys(rng, _):
    values = [rng.choice(VALUES) if rng.random() < 0.8 else damaged(rng, "[a,{b:'c'},1.5]") for _ in range(3)]
    keys = [f"{rng.choice(list(DEFAULTS))}={value}" for value in values]
    assert "model" in yaml.safe_load(printed(from_verl, *keys))


def metrics_file(rng, folder):
    history = read_history(saved(rng, folder / "log", rng.choice([RUN_FILES["metrics.csv"], VERL_LOG])))
    steps = [step for step, _ in history]
    assert steps == sorted(set(steps)) and steps[0] >= 0 and steps[-1] < 2**63


def run_folder(rng, folder):
    (folder / "rollouts").mkdir(exist_ok=True)
    for name, text in RUN_FILES.items():
        (folder / name).write_text(text)
    name = rng.choice(list(RUN_FILES))
    saved(rng, folder / name, RUN_FILES[name], YAML if name == "config.yaml" else ())
    run, responses = read_run(folder), select_responses(folder)
    assert "iteration" in ending(run) and isinstance(run.options, dict)
    assert responses is None or responses.first


def config_file(rng, folder):
    original = ROOT / rng.choice(["configs/sentiment_ppo.yaml", "callbacks/rollback.yaml"])
    path = saved(rng, folder / "a.yaml", original.read_text(), YAML)
    assert isinstance(flatten(parse_config(without_secrets(path.read_text(errors="replace")))), dict)
    assert all(isinstance(key, str) for key in read_configs([original, path]))


def checkpoint(rng, folder):
    tensors, state = {"a.0": torch.arange(12.0).view(3, 4), "a.1": torch.ones(3, 4)}, {"format_version": 1, "step": 7}
    if not (folder / "trainer.pt").exists():
        write_tensors(tensors, FileSystemWriter(folder))
        torch.save(state, folder / "trainer.pt")
    path = rng.choice(sorted(folder.iterdir()))
    path.write_bytes(flipped(rng, original := path.read_bytes()))
    try:
        assert read_trainer_state(folder) == state
        TensorReader(folder).verify()
        load_tensors(loaded := {name: torch.zeros(3, 4) for name in tensors}, folder)
        torch.testing.assert_close([loaded, read_tensors(folder, "")], [tensors] * 2, atol=0, rtol=0)
    finally:
        path.write_bytes(original)


def response(rng, _):
    forms = [
        r"So \boxed{\frac{1}{2}}.",
        r"\boxed 18",
        "#### 1,250.5",
        r"The answer is $0.1\overline{6}$ cm.",
        "9 * 2 = 18",
    ]
    text = damaged(rng, rng.choice(forms), MATHS)
    sample = SimpleNamespace(response=text, prompt=SimpleNamespace(ground_truth="18", origin="row 1"))
    assert all(reward([sample])[0].score in (0, 1) for reward in (GSM8KReward(), ExactMatchReward()))
    for reading in final_readings(text, is_cut_off=False):
        assert len(reading) <= 2 * LONGEST_ANSWER and plainly_same("18", tidy(reading)) in (True, False, None)


def ground_truth(rng, _):
    truth = damaged(rng, rng.choice(["1,250.5", "So 2. #### 2", "1.8E+01", "3/4"]), MATHS)
    sample = SimpleNamespace(response="#### 2", prompt=SimpleNamespace(ground_truth=truth, origin="row 1"))
    assert GSM8KReward()([sample])[0].score in (0, 1)


def condition(rng, _):
    (parsed,) = parse_conditions(damaged(rng, "kl/ref > 0.5", ["<", ">", ">=", "inf", "Above"]))
    assert isinstance(parsed.metric, str)


CASES = {
    prompt_file: 200,
    binary_prompt_file: 60,
    launch_script: 80,
    verl_keys: 80,
    metrics_file: 200,
    run_folder: 60,
    config_file: 80,
    checkpoint: 100,
    response: 200,
    ground_truth: 100,
    condition: 100,
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_damage_gives_a_result_or_a_named_mistake(case, tmp_path):
    first, accepted = int(os.environ.get("FUZZ_SEED", 0)), 0
    for seed in range(first, first + CASES[case] * int(os.environ.get("FUZZ_SCALE", 1))):
        try:
            with suppress(UsageError), warnings.catch_warnings(action="ignore"):
                case(random.Random(seed), tmp_path)
                accepted += 1
        except Exception as error:
            error.add_note(f"FUZZ_SEED={seed}")
            raise
    assert accepted  # or the damage never gets past the first check
