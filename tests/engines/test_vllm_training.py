"""Training against real vLLM, in the trainer's process and as a server. Each rank also runs this file."""

import gc
import os
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf import ShardedStrategy, UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import VLLMEngine, VLLMServerEngine
from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.host import ModelSource
from tests.engines.server import KEY, KEY_VARIABLE, serve
from tests.parallel.launch import launch, report
from tests.sampling.test_staleness import Watcher
from tests.sampling.test_turns import with_tool
from tests.tiny import Run, build_model, build_tokenizer, read_jsonl, read_metrics, variety, write_jsonl

# Longer than a block of the prefix cache, and the same in every iteration.
PROMPTS = [" ".join("abcdefghijklm"[(row + at * at) % 13] for at in range(65 + row)) for row in range(2)]


def train(folder, policy, engine, model=(), data=(), loaded=None, **options):
    prompts = Path(policy) / "prompts.jsonl"
    files = {"train_files": prompts, "val_files": prompts, "prompts_per_iteration": 2, "samples_per_prompt": 6}
    model = {"algorithm": "grpo", "actor_lr": 3e-3} | dict(model)
    data = files | {"engine": engine, "rewards": [variety], "temperature": 0.7} | dict(data)
    return Run(folder, loaded or policy, model, data, **{"max_steps": 4, "val_check_interval": 2} | options)


def engine_kls(folder):
    return [float(row["kl/engine"]) for row in read_metrics(folder) if row["kl/engine"]]


def rollback_at(step):
    return Rollback(Above("step", step - 0.5, cooldown=99), lr_factor=1.0)


@pytest.fixture
def policy(vllm_policy):
    write_jsonl(Path(vllm_policy) / "prompts.jsonl", PROMPTS)
    return vllm_policy


def client(server, **options):
    return VLLMServerEngine(server.url, api_key_env=KEY_VARIABLE, **options)


@pytest.fixture(params=["in_process", "server"])
def make_engine(request):
    return VLLMEngine if request.param == "in_process" else lambda: client(request.getfixturevalue("server"))


@pytest.mark.filterwarnings("ignore:With top_p")
def test_the_engine_holds_the_weights_after_updates_a_rollback_and_a_resume(tmp_path, policy, make_engine):
    run = train(tmp_path, policy, make_engine(), callbacks=[rollback_at(3)])
    train(tmp_path, policy, make_engine(), data={"top_p": 0.8}, ckpt_path="last", max_steps=6)

    assert [event["action"] for event in run.events] == ["rollback"] and abs(run.column("kl/ref")[3]) < 1e-6
    assert min(run.column("kl/step")) > 1e-3  # so that stale weights would show
    assert len(engine_kls(tmp_path)) == 6 and max(engine_kls(tmp_path)) < 1e-6
    assert not torch.distributed.is_initialized()
    assert "LOCAL_RANK" not in os.environ  # or Lightning would launch no ranks in a later run


def test_the_engine_holds_the_adapter_beside_the_base(tmp_path, policy, make_engine):
    run = train(tmp_path, policy, make_engine(), {"lora_rank": 2, "actor_lr": 2e-2}, callbacks=[rollback_at(3)])
    assert min(run.column("kl/step")) > 1e-3 and max(engine_kls(tmp_path)) < 1e-6
    assert run.data.engine.policy_adapter.rank == 2 and run.data.engine._sync.obstacle is None


@pytest.mark.vllm
def test_the_engine_holds_the_experts_which_the_trainer_keeps_fused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    shape = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 32, "max_position_embeddings": 128}
    policy = build_model(tmp_path / "experts", "qwen3_moe", **shape)
    write_jsonl(tmp_path / "experts/prompts.jsonl", PROMPTS)
    model = AutoModelForCausalLM.from_pretrained(policy)
    for name, weight in model.named_parameters():  # so that no other weight can account for a change
        weight.requires_grad_(".mlp." in name)
    module = {"tokenizer": build_tokenizer(), "actor_lr": 1e-2}
    run = train(tmp_path / "run", policy, VLLMEngine(), module, loaded=model, callbacks=[rollback_at(3)])

    assert run.module.actor.backbone.layers[0].mlp.experts.gate_up_proj.shape == (4, 64, 64)
    assert min(run.column("kl/step")) > 1e-3 and max(engine_kls(tmp_path / "run")) < 1e-6


class Sabotage(Callback):
    def __init__(self, patch):
        self.patch = patch

    def on_train_batch_end(self, trainer, *_):
        self.patch(trainer.datamodule.engine)


@pytest.mark.parametrize("omission", ["weights", "cache"])
def test_leaving_out_the_update_or_the_cache_reset_raises_the_alarm(
    tmp_path, policy, make_engine, monkeypatch, omission
):
    post = ServerClient.post

    def without_reset(self, path, *args, **kwargs):
        path = path.replace("clear_cache=true", "clear_cache=false")
        return {"success": True} if path == "/reset_prefix_cache" else post(self, path, *args, **kwargs)

    def patch(engine):
        if omission == "weights":
            engine.load_weights = lambda _: None
        elif isinstance(engine, VLLMEngine):
            engine.llm.reset_prefix_cache = lambda: True
        else:
            monkeypatch.setattr(ServerClient, "post", without_reset)

    with pytest.raises(UsageError, match=r"kl/engine is .* missed a weight update, kept its prefix cache"):
        train(tmp_path, policy, make_engine(), callbacks=[Sabotage(patch)])
    assert [kl > 1e-4 for kl in engine_kls(tmp_path)] == [False, True, True, True]


def test_with_overlap_a_rollout_is_one_iteration_stale_but_never_from_abandoned_weights(tmp_path, policy, server):
    run = train(tmp_path, policy, client(server, overlap=True), callbacks=[Watcher(), rollback_at(4)], max_steps=6)
    assert [kl > 1e-4 for kl in run.column("kl/engine")] == [False, True, True, True, False, True]


@pytest.mark.parametrize(
    ("options", "architecture", "longest", "message"),
    [
        ({"api_key_env": "NOT_SET"}, None, 9, "wants an API key.*NOT_SET"),
        ({"api_key_env": KEY_VARIABLE}, "gpt2", 9, "serves another model"),
        ({"api_key_env": KEY_VARIABLE, "weight_transfer": "nccl"}, None, 9, "--weight-transfer-config"),
        ({"api_key_env": KEY_VARIABLE}, None, 200, "takes 128 tokens, and this run needs 200"),
    ],
)
def test_an_unfit_server_is_refused_at_the_start(server, policy, tiny, options, architecture, longest, message):
    with pytest.raises(UsageError, match=message) as error:
        VLLMServerEngine(server.url, **options).check(
            ModelSource(tiny(architecture) if architecture else policy), longest
        )
    assert KEY not in str(error.value)


def test_a_server_that_lost_the_runs_weights_ends_it_with_a_checkpoint(tmp_path, policy, server):
    def another_run_stamps_it(engine):
        load = engine.load_weights
        engine.load_weights = lambda weights: (load(weights), engine._set_weight_version())

    engine = client(server, weights_dir=str(tmp_path / "weights"))
    with pytest.raises(UsageError, match=r"lost this run's weights.*Iteration 1 is saved"):
        train(tmp_path, policy, engine, callbacks=[Sabotage(another_run_stamps_it)])
    assert not list((tmp_path / "weights").iterdir())


def test_a_stalled_or_killed_server_loses_no_finished_iteration(tmp_path, policy, server):
    class Interrupt(Callback):
        def __init__(self, step, number):
            self.step, self.number = step, number

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == self.step:
                for connection in trainer.datamodule.engine.servers:
                    connection.timeout = 1
                doomed.signal(self.number)

    options = {"folder": tmp_path / "broken", "policy": policy, "ckpt_path": "last", "max_steps": 6}
    with serve(policy, tmp_path / "log") as doomed:
        with pytest.raises(UsageError, match=r"tried 2 times: no answer in 1 s\. Iteration 1 is saved"):
            train(engine=client(doomed, retries=1), callbacks=[Interrupt(1, signal.SIGSTOP)], **options)
        doomed.signal(signal.SIGCONT)
        with pytest.raises(UsageError, match=r"no connection\. Iteration 4 is saved"):  # in its validation
            train(engine=client(doomed, retries=1), callbacks=[Interrupt(4, signal.SIGKILL)], **options)
    resumed = train(engine=client(server), **options)
    unbroken = train(tmp_path / "unbroken", policy, client(server), max_steps=6)

    assert resumed.column("step") == unbroken.column("step") == list(range(7))
    assert resumed.column("reward/score") == unbroken.column("reward/score")


def on_stages():
    return {"devices": 2, "strategy": ShardedStrategy(pipeline_parallel_size=2), "max_steps": 2}


def on_each_rank(folder, policy, url=None):
    if url is None:
        engine, lora = VLLMEngine(tensor_parallel_size=2), {"lora_rank": 2, "actor_lr": 2e-2}
        first = weakref.ref(train(folder / "adapted", policy, engine, lora, devices=2, max_steps=2).module)
        train(folder / "staged_adapter", policy, engine, lora, **on_stages())
        obstacle = engine._sync.obstacle
        train(folder / "staged", policy, engine, {"teacher": policy}, {"top_p": 0.8}, **on_stages())
        train(folder / "split", policy, engine, data={"rollout_function": with_tool}, devices=2, max_steps=2)
        gc.collect()
        return report(folder, [obstacle, first() is None])
    options = {"devices": 2, "callbacks": [rollback_at(3)]}
    train(folder / "server", policy, VLLMServerEngine(url, api_key_env=KEY_VARIABLE), **options)
    ahead = VLLMServerEngine(url, api_key_env=KEY_VARIABLE, overlap=True)
    train(folder / "overlap", policy, ahead, data={"rollout_function": with_tool}, callbacks=[Watcher()], devices=2)
    lora = {"lora_rank": 2, "actor_lr": 2e-2}
    train(folder / "adapted", policy, VLLMServerEngine(url, api_key_env=KEY_VARIABLE), lora, devices=2)
    staged = on_stages() | {"max_steps": 4, "callbacks": [rollback_at(3)]}
    train(folder / "staged", policy, VLLMServerEngine(url, api_key_env=KEY_VARIABLE), **staged)
    train(folder / "in_process", policy, VLLMEngine(), devices=2, callbacks=[rollback_at(3)])
    return report(folder, torch.distributed.is_initialized())


def test_two_ranks(tmp_path, policy, server):
    assert launch("tests.engines.test_vllm_training", tmp_path, policy, server.url) == [True, True]

    for name in ("server", "adapted", "staged", "in_process"):
        responses = [row["response"] for row in read_jsonl(tmp_path / name / "rollouts/step_000001.jsonl")]
        assert len(engine_kls(tmp_path / name)) == 4 and max(engine_kls(tmp_path / name)) < 1e-6
        assert len(responses) == 12 and len(set(responses)) > 8
    assert [kl > 1e-4 for kl in engine_kls(tmp_path / "overlap")] == [False, True, True, True]


def test_one_engine_over_two_ranks_serves_several_runs_and_lets_the_first_be_collected(tmp_path, policy):
    assert launch("tests.engines.test_vllm_training", tmp_path, policy) == [[None, True]] * 2
    for name in ("adapted", "staged_adapter", "staged", "split"):
        assert len(engine_kls(tmp_path / name)) == 2 and max(engine_kls(tmp_path / name)) < 1e-6


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), *sys.argv[2:])
