"""Whole runs with tools, from the command line and from the examples."""

import json
import runpy
import sys
import threading
import time
from functools import partial

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from lit_rlhf.cli import main
from tests.sampling.scripted import END, byte_tokenizer, converse
from tests.sampling.test_tools import call, results
from tests.tiny import ROOT, free_port, read_jsonl, read_metrics, write_jsonl

GAME = '''
def double(number: int) -> int:
    """Doubles.

    Args:
        number: Any.
    """
    return 2 * number


TOOLS = [double]


class Counter:
    def reset(self, **row):
        self.count = 0
        return "Count."

    def up(self) -> int:
        """Adds one."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count


def counted(completions, **kwargs):
    said = [sum(message.get("name") == "up" for message in chat) for chat in completions]
    counts = [each.count for each in kwargs["environments"] if isinstance(each, Counter)]
    return [float(count == calls) for count, calls in zip(counts, said)]
'''


def chooser(folder, phrases):
    """A policy whose every turn is one of these phrases, all equally likely, and then its end."""
    tokenizer = byte_tokenizer(phrases=phrases)
    size, ids = len(tokenizer), tokenizer.convert_tokens_to_ids(phrases)
    shape = {"hidden_size": 272, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"head_dim": 8, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=size, **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(size, 272))
        for weight in model.model.layers.parameters():
            weight.zero_()
        head = model.lm_head.weight.zero_()
        head[ids], head[:, ids] = 2, 0
        head[tokenizer.eos_token_id, ids] = 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_an_environment_with_no_prompt_file_trains_and_resumes_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game.py").write_text(GAME)
    policy = chooser(tmp_path / "policy", [call("up"), call("double", number=4), "<tool_call>oops", "Done."])
    reward = {"class_path": "FunctionReward", "init_args": {"function": "game.py:counted", "weight": 0}}
    config = {
        "model": {"policy": policy, "algorithm": "grpo", "use_reference": False},
        "data": {"rewards": [reward], "prompts_per_iteration": 4, "max_new_tokens": 600},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    flags = ["--data.tools=[game.py:TOOLS]", "--data.environment=game.py:Counter", "--data.max_turns=3"]
    run = tmp_path / "run"
    main(["check", "--config=c.yaml", *flags])
    main(["fit", "--config=c.yaml", *flags, f"--trainer.default_root_dir={run}", "--trainer.max_steps=1"])
    monkeypatch.chdir(run)
    main(["fit", "--config=config.yaml", "--ckpt_path=last", "--trainer.max_steps=2"])

    first, last = ({name: float(value) for name, value in row.items() if value} for row in read_metrics(run))
    assert 0 < first["reward/Counter"] < 1 and first["actor/grad_norm"] > 0.1 and last["tools/double_calls"] > 0
    assert first["reward/counted"] == last["reward/counted"] == 1 and first["kl/engine"] < 1e-8
    assert first["tools/up_calls"] == first["reward/score"] and first["tools/double_calls"] > 0
    assert first["tools/error_fraction"] == first["tools/malformed_fraction"] > 0
    rows = read_jsonl(run / "rollouts/step_000001.jsonl")
    doubled = next(entry for row in rows for entry in row["transcript"] if entry.get("name") == "double")
    assert (doubled["text"], json.loads(doubled["arguments"])) == ("8", {"number": 4})
    assert rows[0]["prompt"] == [{"role": "user", "content": "Count."}]


def test_a_rows_tools_count_towards_its_length(fit, tmp_path):
    def row(name):
        return {"prompt": [{"role": "user", "content": "a"}], "tools": [{"name": name}]}

    data = {"train_files": write_jsonl(tmp_path / "p.jsonl", [row("x" * 60), row("tides")]), "max_prompt_tokens": 50}
    with pytest.warns(UserWarning, match="1 of 2 prompts are over the limit"):
        run = fit(policy=chooser(tmp_path / "policy", ["So."]), data=data | {"prompts_per_iteration": 1}, max_steps=1)
    assert "tides" in run.data.tokenizer.decode(run.data.train_batches.prompts[0].ids)


@pytest.mark.parametrize("name", ["lockers.py", "lockers_agent.py"])
def test_the_locker_examples_pay_a_policy_that_looks_the_code_up(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delitem(sys.modules, "lockers", raising=False)
    example = runpy.run_path(str(ROOT / "examples" / name))
    lockers = example["Lockers"]()
    lockers.reset(seed=0)
    code = lockers.codes[lockers.wanted]
    turns = [call("look_up", locker=lockers.wanted) + END, f"It is {code}.{END}"]
    options = {"function": example["play"]} if "play" in example else {"environment": example["Lockers"]}

    (sample,) = converse(turns, [{"seed": 0}], **options)

    assert results(sample) == [(None, code)]
    taken = [sample.prompt.columns["is_right"]] if "play" in example else [[sample.messages], [lockers]]
    assert example["gave_the_code"](*taken) in (1.0, [1.0])


def test_an_openenv_server_is_played_through_its_client():
    pytest.importorskip("openenv", reason="openenv needs another version of mcp than vLLM does")
    example, port = runpy.run_path(str(ROOT / "examples/openenv_game.py")), free_port()
    server = example["server"](port)
    threading.Thread(target=server.run, daemon=True).start()
    while not server.started:
        time.sleep(0.05)
    try:
        turns = [call("guess", number=number) + END for number in (3, 7)] + [f"So.{END}"]
        rows = [{"seed": seed} for seed in (0, 1, 2)]  # whose secrets are 7, 3 and 1
        samples = converse(turns, rows, environment=partial(example["Guessing"], port), iterations=2)
    finally:
        server.should_exit = True

    over = str({"error": "The game is over."})
    hints = [[text for _, text in results(sample)] for sample in samples]
    assert hints == [["Higher.", "Right."], ["Right.", over], ["Lower.", "Lower."]]
    assert [sample.environment_scores["Guessing"] for sample in samples] == [1, 1, 0]
