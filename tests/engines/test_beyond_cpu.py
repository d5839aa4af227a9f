"""What real vLLM cannot show on a CPU, or only slowly: sleep, NCCL, half precision and a flaky server."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import Request, Sampling, TorchEngine, VLLMEngine, sampler, vllm_engine, vllm_options
from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.engines.weight_transfer import NCCLTransfer
from lit_rlhf.host import ModelSource
from lit_rlhf.models.weights import ModelWeights
from lit_rlhf.truncation import Truncation
from tests.tiny import PROMPTS, Gradients

GRPO = {"algorithm": "grpo", "actor_lr": 3e-3}
GPU = torch.device("cuda", 0)


class SleepyLLM:
    """vLLM's sleep protocol around a torch engine: level 2 loses the weights, and each part wakes apart."""

    def __init__(self, source):
        self.engine, self.asleep, self.naps = TorchEngine(), set(), 0
        self.engine.start(source, torch.device("cpu"), 64)
        self.llm_engine, self.is_shut_down = SimpleNamespace(engine_core=self), False
        self.model_config = SimpleNamespace(max_model_len=64)

    def shutdown(self):
        assert not self.asleep
        self.is_shut_down = True

    def sleep(self, level):
        assert level == 2 and not self.asleep
        self.asleep, self.naps = {"weights", "kv_cache"}, self.naps + 1
        for parameter in self.engine.model.parameters():
            parameter.data = torch.zeros_like(parameter)

    def wake_up(self, tags=("weights", "kv_cache")):
        assert self.asleep >= set(tags)
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        assert self.asleep == {"kv_cache"}
        copies = [(name, tensor.clone()) for name, tensor in kwargs["weights_iterator"]]
        self.engine.load_weights(SimpleNamespace(live=lambda: copies))

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, options, use_tqdm):
        assert not self.asleep
        requests = [Request(tuple(p["prompt_token_ids"]), o.seed) for p, o in zip(prompts, options, strict=True)]
        sampling = Sampling(options[0].max_tokens, temperature=options[0].temperature)
        for done in self.engine.generate(requests, sampling):
            steps = [{i: SimpleNamespace(logprob=p)} for i, p in zip(done.ids, done.logprobs, strict=True)]
            yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=done.ids, logprobs=steps, finish_reason="length")])


@pytest.mark.usefixtures("vllm_policy")
def test_a_sleeping_engine_and_an_offloaded_trainer_keep_their_weights(fit, monkeypatch):
    start, engines, parked = sampler.Sampler.__init__, [], []

    def start_as_on_a_gpu(self, engine, host, device, longest):
        engines.append(SleepyLLM(host.policy_source))
        monkeypatch.setattr(vllm_engine, "_build", lambda *_: engines[-1])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 2))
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


@pytest.fixture
def on_a_gpu(tiny, monkeypatch):
    """Starts a `VLLMEngine` around a `SleepyLLM`, on a GPU that is half free and lacks bfloat16."""
    monkeypatch.setattr(vllm_engine, "_build", lambda arguments, _: SleepyLLM(ModelSource(arguments["model"])))
    monkeypatch.setattr(vllm_engine, "_set_environment", lambda: None)
    monkeypatch.setattr(vllm_engine, "dist", SimpleNamespace(is_initialized=lambda: False))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 2))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)

    def start(longest=64):
        engine = VLLMEngine()
        engine.start(ModelSource(tiny()), GPU, longest)
        return engine

    return start


@pytest.mark.parametrize("has_room", [True, False])
def test_an_engine_is_never_shut_down_in_its_sleep(on_a_gpu, monkeypatch, has_room):
    engine = on_a_gpu()
    llm = engine.llm
    engine.rest()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(has_room), 2))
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


def test_a_token_just_outside_the_trainers_top_k_counts_as_kept():
    mass = Truncation(top_k=2).log_kept_mass(torch.tensor([[0.5, 0.3, 0.2]] * 2), torch.tensor([0, 2])).exp()
    assert mass.tolist() == pytest.approx([0.8, 1.0])


def test_diverged_weights_are_named(fit):
    with pytest.raises(UsageError, match="diverged"):
        fit(data={"engine": Skewed(torch.nan, torch.float32)})


def test_without_vllm_the_message_gives_the_install_command(fit, monkeypatch):
    monkeypatch.setattr(vllm_options, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[vllm\]'"):
        fit(data={"engine": VLLMEngine()})


@pytest.fixture
def stand_in():
    """A server on loopback that notes each request, and fails with the statuses in `failures` first."""
    state = SimpleNamespace(calls=[], failures=[])

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            state.calls.append((self.path.partition("?")[0], json.loads(body or "null")))
            self.send_response(state.failures.pop(0) if state.failures else 200)
            self.end_headers()
            self.wfile.write(b'{"success": true, "world_size": 2}')

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state.client = ServerClient(f"http://127.0.0.1:{server.server_port}/v1/", "NOT_SET", timeout=30, retries=1)
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("failures", "tries", "message"),
    [([503], 2, None), ([503, 500], 2, "tried 2 times: status 500"), ([404], 1, "VLLM_SERVER_DEV_MODE=1")],
)
def test_retries_are_bounded_and_only_for_the_servers_faults(stand_in, failures, tries, message):
    stand_in.failures += failures
    if message is None:
        assert stand_in.client.post("/resume")["success"]
    else:
        with pytest.raises(UsageError, match=message):
            stand_in.client.post("/resume")
    assert len(stand_in.calls) == tries


def test_nccl_transfer_drives_vllms_own_sender(stand_in, vllm_policy, monkeypatch):
    from vllm.distributed.weight_transfer import nccl_engine

    sent, model = [], AutoModelForCausalLM.from_pretrained(vllm_policy)
    group = SimpleNamespace(broadcast=lambda tensor, **_: sent.append(tensor), destroy=lambda: None)
    monkeypatch.setattr(nccl_engine, "open_trainer_endpoint", lambda info: group)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    transfer = NCCLTransfer([stand_in.client], torch.bfloat16, address=None)

    for _ in range(2):
        transfer.send(ModelWeights(model))
    transfer.close()

    update = "pause start_weight_update update_weights finish_weight_update reset_prefix_cache resume "
    routes = f"get_world_size init_weight_transfer_engine {update * 2} shutdown_weight_transfer_engine"
    assert [path[1:] for path, _ in stand_in.calls] == routes.split()
    meeting = nccl_engine.NCCLWeightTransferInitInfo(**stand_in.calls[1][1]["init_info"])
    assert (meeting.master_address, meeting.world_size, meeting.rank_offset) == ("127.0.0.1", 3, 1)
    announced = nccl_engine.NCCLWeightTransferUpdateInfo(**stand_in.calls[4][1]["update_info"])
    assert announced.names == [name for name, _ in ModelWeights(model).saved()]
    assert [list(tensor.shape) for tensor in sent] == announced.shapes * 2
    assert torch.equal(sent[0], model.model.embed_tokens.weight.bfloat16())


def test_a_key_cannot_be_part_of_an_address():
    with pytest.raises(UsageError, match="with its key in the environment") as error:
        ServerClient("http://:secret@127.0.0.1:1", "NOT_SET", timeout=1, retries=0)
    assert "secret" not in str(error.value)
