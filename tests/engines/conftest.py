from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.accelerators import cuda as lightning_cuda

from lit_rlhf.engines import VLLMEngine, vllm_engine
from lit_rlhf.host import ModelSource
from lit_rlhf.parallel.device_peak import PEAK
from tests.engines.server import serve
from tests.engines.sleepy import GIB, GPU, SleepyLLM
from tests.tiny import build_model


@pytest.fixture(scope="session")
def vllm_policy(tmp_path_factory):
    """A tiny Llama that vLLM can run. A test that depends on it is marked `vllm`; any other of vLLM must say so."""
    shape = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": 128, "tie_word_embeddings": True}
    return build_model(tmp_path_factory.mktemp("vllm_policy"), "llama", **shape)


@pytest.fixture(scope="session")
def server(vllm_policy, tmp_path_factory):
    with serve(vllm_policy, tmp_path_factory.mktemp("server") / "log", lora=True) as running:
        yield running


@pytest.fixture
def gpu(monkeypatch):
    """A GPU of 80 GiB that is half free, and the counters of torch's allocator."""
    state = SimpleNamespace(free=40 * GIB, allocated=0, peak=0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (state.free, 80 * GIB))
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda _: max(state.peak, state.allocated))
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda _: setattr(state, "peak", 0))
    monkeypatch.setattr(vllm_engine, "_sleeping_bytes", lambda: 0)
    monkeypatch.setattr(lightning_cuda, "_clear_cuda_memory", lightning_cuda._clear_cuda_memory)
    for counter in vars(PEAK):
        monkeypatch.setattr(PEAK, counter, 0)
    return state


@pytest.fixture
def on_a_gpu(tiny, gpu, monkeypatch):
    """Starts a `VLLMEngine` around a `SleepyLLM`, on a GPU that is half free and lacks bfloat16."""
    monkeypatch.setattr(vllm_engine, "_build", lambda given, _: SleepyLLM(ModelSource(given["model"]), given))
    monkeypatch.setattr(vllm_engine, "_set_environment", lambda: None)
    monkeypatch.setattr(vllm_engine, "dist", SimpleNamespace(is_initialized=lambda: False))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)

    def start(longest=64, engine=None):
        engine = engine or VLLMEngine()
        engine.start(ModelSource(tiny()), GPU, longest)
        return engine

    return start
