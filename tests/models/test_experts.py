import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.experts import stacked_experts
from lit_rlhf.parallel.dims import ParallelDims
from tests.models.test_actor import BATCH
from tests.tiny import build_model


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "grouped_mm" in function.__name__:
            self.dtypes.add(args[1].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_on_one_device_experts_compute_in_bf16_and_learn_in_fp32(tmp_path, architecture):
    # Each token visits all experts, or rounding could send it to another.
    source, gradients = ModelSource(build_model(tmp_path, architecture, num_experts_per_tok=4)), []
    for dtype in (torch.float32, torch.bfloat16):
        actor = Actor(source)
        actor.place(ParallelDims(dtype=dtype))
        with GroupedProducts() as products:
            actor(BATCH).logprobs.sum().backward()
        assert products.dtypes == {dtype}
        gradients.append(torch.cat([p.grad.flatten() for part in stacked_experts(actor) for p in part.parameters()]))

    exact, half = gradients
    assert half.dtype == torch.float32 and (half - exact).norm() < 0.1 * exact.norm()
