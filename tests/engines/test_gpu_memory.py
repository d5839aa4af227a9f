"""How vLLM and the trainer share a GPU's memory."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CUDAAccelerator

from lit_rlhf import UsageError
from lit_rlhf.engines import VLLMEngine, sampler, vllm_engine
from lit_rlhf.engines.trainer_memory import TrainerMemory
from lit_rlhf.engines.vllm_engine import _sleeping_bytes
from lit_rlhf.engines.vllm_options import automatic_share
from lit_rlhf.host import ModelSource
from lit_rlhf.parallel import ranks
from lit_rlhf.training.speed import peak_memory
from tests.engines.sleepy import GIB, GPU, SleepyLLM
from tests.tiny import PROMPTS, Gradients


@pytest.mark.parametrize(
    ("total", "free", "options", "share"),
    [
        (100, 70, {}, 0.48),  # less the headroom and the state to come
        (100, 98, {"offload_trainer": True}, 0.90),
        (100, 70, {"sleep": False}, 0.22),
        (20, 19, {}, 0.15),  # a small GPU keeps 2 GiB of headroom
        (100, 20, {}, 0.0),
    ],
)
def test_the_share_leaves_what_the_trainer_will_need(total, free, options, share):
    assert automatic_share(total * GIB, free * GIB, state_bytes=14 * GIB, gradient_bytes=4 * GIB, **options) == share


def test_vllm_starts_with_the_given_share_or_the_least_that_a_rank_has_free(on_a_gpu, gpu, monkeypatch):
    def share(**options):
        engine = VLLMEngine(**options)
        engine.trainer_memory = TrainerMemory(state_bytes=8 * GIB)
        return on_a_gpu(engine=engine).llm.arguments["gpu_memory_utilization"]

    assert (share(), share(offload_trainer=True), share(gpu_memory_utilization=0.45)) == (0.32, 0.42, 0.45)
    with monkeypatch.context() as patch:
        patch.setattr(ranks, "gather", lambda work: [work(), 0.25])
        assert share() == 0.25
    gpu.free = 10 * GIB
    with pytest.raises(UsageError, match=r"leaves vLLM no memory.*Set offload_trainer"):
        share()


@pytest.mark.parametrize("model", [{}, {"lora_rank": 2}])
def test_the_engine_is_told_what_the_gradients_will_take(fit, model):
    run = fit(model=model, max_steps=1, callbacks=[gradients := Gradients()])

    largest = max(sum(grad.nbytes for grad in update.values()) for update in gradients.updates)
    assert run.data.engine.trainer_memory == TrainerMemory(0, largest)
    assert TrainerMemory.of(run.module, GPU) == TrainerMemory()  # as under cpu_offload


def test_a_validation_leaves_room_for_a_fit_with_the_same_engine(fit):
    run = fit(max_steps=1, data={"val_files": PROMPTS})
    module, data = type(run.module)(run.module.policy_source.name), run.data
    later = sum(2 * state["exp_avg"].nbytes for each in run.trainer.optimizers for state in each.state.values())
    later += sum(p.nbytes for network in (run.module.critic, run.module.reference) for p in network.parameters())

    type(run.trainer)(run.folder / "again", accelerator="cpu", enable_progress_bar=False).validate(module, data)
    assert data.engine.trainer_memory.state_bytes == pytest.approx(later, rel=0.01)


@pytest.mark.usefixtures("vllm_policy", "gpu")
@pytest.mark.parametrize("fails", [False, True])
def test_all_but_the_policy_is_parked_before_vllms_weights_wake(fit, tiny, monkeypatch, fails):
    start, seen, watcher = sampler.Sampler.__init__, [], Callback()
    watcher.setup = lambda trainer, *_, **__: setattr(watcher, "trainer", trainer)
    llm = SleepyLLM(ModelSource(tiny()))

    def start_as_on_a_gpu(self, engine, host, device, longest):
        for weight in (*host.parameters(), *host.reference.parameters()):
            weight.data = weight.data.clone()  # a mapped file cannot be parked
        start(self, engine, host, GPU, longest)

    def on_the_gpu():
        module, (optimizer, _) = watcher.trainer.lightning_module, watcher.trainer.optimizers
        parts = {name: next(getattr(module, name).parameters()) for name in ("actor", "critic", "reference")}
        parts["moments"] = next(iter(optimizer.state.values()))["exp_avg"]
        return {name for name, tensor in parts.items() if tensor.untyped_storage().nbytes()}

    def fail(*_, **__):
        raise UsageError("The reload failed.")

    def on_wake(tags):
        seen.append((*tags, on_the_gpu()))
        if fails and len(seen) == 3:
            llm.collective_rpc = fail

    llm.on_wake = on_wake
    monkeypatch.setattr(vllm_engine, "_build", lambda *_: llm)
    monkeypatch.setattr(sampler.Sampler, "__init__", start_as_on_a_gpu)
    options = {"data": {"engine": VLLMEngine(dtype="float32", offload_trainer=True)}, "callbacks": [watcher]}
    if fails:
        with pytest.raises(UsageError, match="The reload failed"):
            fit(**options)
    else:
        fit(**options)

    assert seen[:-1] == ([("weights", {"actor"}), ("kv_cache", set())] * 2)[: 4 - fails]  # and then the shutdown
    assert llm.naps == 3 and on_the_gpu() == {"actor", "critic", "reference", "moments"}


@pytest.mark.usefixtures("vllm_policy")
def test_the_peak_counts_vllm_only_while_it_is_awake(on_a_gpu, gpu, monkeypatch):
    from vllm.device_allocator import AllocationData
    from vllm.device_allocator.cumem import CuMemAllocator

    engine, sizes, allocator = on_a_gpu(), {"weights": 15, "kv_cache": 25, "trainer": 20}, CuMemAllocator()
    addresses = dict(enumerate(sizes))

    def snapshot():
        return [{"address": address, "allocated_size": sizes[tag]} for address, tag in addresses.items()]

    def sleeping_bytes():
        for address, tag in list(addresses.items())[:2]:
            allocator.pointer_to_data[address] = AllocationData((0, 32, address, 0), tag)
            allocator.pointer_to_data[address].is_asleep = tag in engine.llm.asleep
        return _sleeping_bytes()

    monkeypatch.setattr(CuMemAllocator, "instance", allocator)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", snapshot)
    monkeypatch.setattr(vllm_engine, "_sleeping_bytes", sleeping_bytes)

    gpu.allocated = 60
    engine.rest()
    gpu.peak = 60 + 30  # an update
    assert peak_memory(GPU) == 60
    gpu.peak = 60 + 50
    assert peak_memory(GPU) == 20 + 50
    engine.llm.collective_rpc = lambda *_, **__: setattr(gpu, "peak", 60 + 40)
    engine.load_weights(SimpleNamespace(saved=list))
    assert peak_memory(GPU) == 20 + 15 + 40
    engine.wake()
    assert peak_memory(GPU) == 20 + 15 + 40
    gpu.peak = 60 + 18
    assert peak_memory(GPU) == 78


def test_lightning_leaves_cublas_its_workspaces_once_vllm_has_started(on_a_gpu, monkeypatch):
    clearings, trainer = [], SimpleNamespace(local_rank=0)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: clearings.append(1), raising=False)
    monkeypatch.setattr(CUDAAccelerator, "set_nvidia_flags", lambda *_: None)

    for _ in range(2):
        CUDAAccelerator().teardown()
        CUDAAccelerator().setup(trainer)
        assert len(clearings) == 2
        on_a_gpu()
