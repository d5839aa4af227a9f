"""What speed rests on, counted and not timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from lit_rlhf import trainer
from lit_rlhf.callbacks import DualClip, EntropyBonus
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.layout import Sequences
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.training import speed
from lit_rlhf.training.passes import Attempt
from tests.flash import flash_on_cpu
from tests.tiny import Gradients, variety

pytestmark = pytest.mark.slow

DATA = {"rewards": [variety], "samples_per_prompt": 2}
ROWS = Sequences(((3, 4, 5),) * 20 + ((6,) * 10,), ((7, 8, 9, 10, 11),) * 21, width=5)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.shapes = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        by_numbers = function.__name__ == "index.Tensor" and all(i is None or i.dtype != torch.bool for i in args[1])
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags) and not by_numbers:
            self.waits.add(function.__name__)
        result = function(*args, **kwargs or {})
        self.shapes |= {each.shape for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
        return result


@pytest.mark.filterwarnings("ignore:With top_p")
@pytest.mark.parametrize("model", [{}, {"algorithm": "gspo", "kl_estimator": "exact"}, {"algorithm": "grpo"}])
def test_no_micro_batch_needs_a_value_on_the_host(fit, monkeypatch, model):
    operations, one_pass = Operations(), Attempt._pass

    def watched(*arguments):
        with operations:
            return one_pass(*arguments)

    monkeypatch.setattr(Attempt, "_pass", watched)
    fit("llama", model=model, data=DATA | {"top_p": 0.9}, callbacks=[DualClip(), EntropyBonus()], max_steps=1)
    assert operations.shapes and not operations.waits


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_flash_attention_needs_no_value_on_the_host(tiny, architecture):
    actor = Actor(ModelSource(tiny(architecture)))
    with flash_on_cpu() as calls:
        actor.place(ParallelDims(dtype=torch.bfloat16))
        calls.clear()
        with Operations() as operations:
            actor(ROWS).logprobs.sum().backward()
    assert len(calls) == 2 and not operations.waits


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "mistral", "gemma2"])
def test_nothing_grows_with_the_square_of_a_row(tiny, architecture):
    actor, length = Actor(ModelSource(tiny(architecture))), 3 + 10 + 21 * 4
    with Operations() as operations:
        actor(ROWS).logprobs.sum().backward()
    assert {shape.count(length) for shape in operations.shapes if len(shape) > 2} == {0, 1}


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_count_of_operations_is_near_torchs(tiny, architecture):
    actor, rows = Actor(ModelSource(tiny(architecture))), Sequences(((3,) * 20,), ((4,) * 20,), width=20)
    actor.take_flops()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        actor(rows).logprobs.sum().backward()
    # torch counts the masked half of attention, and the logits that are computed again.
    assert 0.85 < actor.take_flops() / counted.get_total_flops() < 1 and actor.take_flops() == 0


def test_speed_and_memory_are_logged_and_utilisation_where_the_peak_is_known(fit, monkeypatch):
    assert not fit(data=DATA, max_steps=1).column("time/mfu")
    monkeypatch.setattr(speed, "_peak_flops", lambda *_: 1e15)
    run = fit(data=DATA, max_steps=1)
    names = ("time/tokens_per_second", "time/iteration", "response/length", "time/peak_memory_gib", "time/mfu")
    (rate,), (seconds,), (length,), (memory,), (share,) = map(run.column, names)
    assert rate * seconds == pytest.approx(8 * length, rel=1e-3) and 0.1 < memory < 100 and 0 < share < 1e-3


def test_compiling_keeps_the_gradient_and_new_lengths_compile_nothing(fit):
    plain, compiled, graphs = Gradients(), Gradients(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"data": DATA, "max_steps": 1, "enable_checkpointing": False}
    fit("llama", model={"algorithm": "grpo", "use_reference": False}, callbacks=[plain], **options)
    with torch.compiler.set_stance("default", force_backend=backend):
        model = {"algorithm": "grpo", "use_reference": False, "compile": True}
        module = fit("llama", model=model, callbacks=[compiled], **options).module
        before = len(graphs)
        module.actor(ROWS).logprobs.sum().backward()

    torch.testing.assert_close(compiled.updates, plain.updates, atol=1e-6, rtol=1e-4)
    assert len(graphs) == before and 0 < before <= 10  # the layers share them


@pytest.mark.parametrize(("given", "expected"), [({}, "bf16-mixed"), ({"precision": "32-true"}, "32-true")])
def test_a_gpu_computes_in_bf16_unless_told_otherwise(monkeypatch, given, expected):
    monkeypatch.setattr(trainer, "_gpu_has_bf16", lambda: True)
    monkeypatch.setattr(trainer, "strategy_options", lambda _: {})
    assert trainer._resolved(trainer.DEFAULTS | {"accelerator": "cuda"} | given)["precision"] == expected
    assert "precision" not in trainer._resolved(trainer.DEFAULTS | {"accelerator": "cpu"})
