"""What real vLLM cannot show on a CPU, or only slowly: sleep, a GPU's memory and half precision."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import RLHFModule, RolloutDataModule, UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import TorchEngine, VLLMEngine, sampler, vllm_engine, vllm_options
from tests.engines.sleepy import GPU, SleepyLLM
from tests.tiny import PROMPTS, Gradients, variety

GRPO = {"algorithm": "grpo", "actor_lr": 3e-3}


@pytest.mark.usefixtures("vllm_policy", "gpu")
def test_a_sleeping_engine_and_an_offloaded_trainer_keep_their_weights(fit, monkeypatch):
    start, engines, parked = sampler.Sampler.__init__, [], []

    def start_as_on_a_gpu(self, engine, host, device, longest):
        engines.append(SleepyLLM(host.policy_source))
        monkeypatch.setattr(vllm_engine, "_build", lambda *_: engines[-1])
        start(self, engine, host, GPU, longest)

    def options(offload):
        engine = VLLMEngine(dtype="float32", offload_trainer=offload)

        def watch_memory(method):
            def watched(*arguments):
                moments = next(iter(watcher.trainer.optimizers[0].state.values()))
                parked.append(moments["exp_avg"].untyped_storage().nbytes() == 0)
                return method(*arguments)

            return watched

        watcher = Callback()
        watcher.setup = lambda trainer, *_, **__: setattr(watcher, "trainer", trainer)
        engine.generate, engine.close = watch_memory(engine.generate), watch_memory(engine.close)
        data = {"engine": engine, "val_files": PROMPTS, "samples_per_prompt": 1, "prompts_per_iteration": 4}
        return {"data": data, "callbacks": [Rollback(Above("step", 1.5, cooldown=9)), watcher], "max_steps": 3}

    monkeypatch.setattr(sampler.Sampler, "__init__", start_as_on_a_gpu)
    offloaded, plain = fit(**options(True)), fit(**options(False))

    assert parked == [True] * 8 + [False] * 8  # three rollouts, two validations of two batches, and the shutdown
    assert engines[0].naps == 1 + 7 and max(offloaded.column("kl/engine")) < 1e-8
    torch.testing.assert_close(offloaded.weights(), plain.weights(), atol=0, rtol=0)


@pytest.mark.parametrize("has_room", [True, False])
def test_an_engine_is_never_shut_down_in_its_sleep(on_a_gpu, gpu, has_room):
    engine = on_a_gpu()
    llm = engine.llm
    engine.rest()
    gpu.free *= has_room
    engine.close()
    assert (llm.is_shut_down, bool(llm.asleep)) == (has_room, not has_room)


def test_an_engine_spares_the_process_group_of_a_trainer_with_one_rank(on_a_gpu, monkeypatch):
    monkeypatch.setattr(vllm_engine, "dist", SimpleNamespace(is_initialized=lambda: True))
    engine = on_a_gpu()
    engine.close()
    assert not engine.llm.is_shut_down


def test_an_old_gpu_samples_in_float16_and_too_short_a_context_is_refused(on_a_gpu):
    assert on_a_gpu().dtype == torch.float16
    with pytest.raises(UsageError, match="started for 64 tokens, and this run needs 65"):
        on_a_gpu(longest=65)


class Skewed(TorchEngine):
    """Reports each token as `factor` times less likely than it was."""

    def __init__(self, factor, dtype):
        super().__init__()
        self.shift, self.claimed_dtype = torch.tensor(factor).log().item(), dtype

    def generate(self, requests, sampling):
        self.dtype = self.claimed_dtype
        completions = super().generate(requests, sampling)
        return [replace(done, logprobs=tuple(p - self.shift for p in done.logprobs)) for done in completions]


@pytest.mark.filterwarnings("ignore:With top_k")
@pytest.mark.parametrize("mini_batches", [1, 2])
@pytest.mark.parametrize(("factor", "weight"), [(0.9, 0.9), (3.0, 2.0)])
def test_a_half_precision_samplers_tokens_are_reweighted_up_to_the_cap(fit, mini_batches, factor, weight):
    def gradient(engine):
        recorder = Gradients()
        model = GRPO | {"kl_coef": 0, "max_engine_kl": 9, "mini_batches": mini_batches}
        fit(model=model, data={"engine": engine, "top_k": 8}, callbacks=[recorder], max_steps=1)
        return torch.cat([grad.flatten() for grad in recorder.updates[0].values()])

    plain = gradient(TorchEngine())
    assert plain.norm() > 0.1
    torch.testing.assert_close(gradient(Skewed(factor, torch.bfloat16)), weight * plain, atol=1e-5, rtol=1e-4)


def test_the_alarm_allows_what_the_precision_explains(fit):
    assert fit(data={"engine": Skewed(1.05, torch.bfloat16)}).column("kl/engine") == pytest.approx(
        [1.2e-3] * 2, rel=0.1
    )
    with pytest.raises(UsageError, match=r"Skewed and the trainer disagree.*float32 allows 0\.0001.*never agreed"):
        fit(data={"engine": Skewed(1.05, torch.float32)})


def test_diverged_weights_are_named(fit):
    with pytest.raises(UsageError, match="diverged"):
        fit(data={"engine": Skewed(torch.nan, torch.float32)})


def test_without_vllm_the_message_gives_the_install_command(fit, monkeypatch):
    monkeypatch.setattr(vllm_options, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[vllm\]'"):
        fit(data={"engine": VLLMEngine()})


def test_a_gpu_without_vllm_is_told_of_it_once_unless_the_engine_was_chosen(tiny, monkeypatch, usage_warnings):
    monkeypatch.setattr(vllm_options, "find_spec", lambda name: None)
    trainer = SimpleNamespace(lightning_module=RLHFModule(tiny()), strategy=SimpleNamespace(root_device=GPU))
    trainer.world_size = 1

    for engine, told in ((TorchEngine(), 0), (None, 1)):
        data = RolloutDataModule(PROMPTS, rewards=[variety], prompts_per_iteration=4, max_new_tokens=6, engine=engine)
        data.trainer = trainer
        data.setup("fit")
        data.setup("fit")
        assert isinstance(data.engine, TorchEngine)
        assert sum("pip install '.[vllm]'" in message for message in usage_warnings()) == told
