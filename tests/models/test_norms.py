from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import load_model
from lit_rlhf.models.norms import fuse_norms, shorten_norms


@pytest.mark.parametrize(("architecture", "count"), [("llama", 5), ("qwen2", 5), ("qwen3", 9), ("gemma2", 0)])
def test_fused_norms_change_no_value_and_no_gradient(tiny, architecture, count):
    plain = load_model(AutoModelForCausalLM, ModelSource(tiny(architecture)))
    for weight in plain.parameters():
        nn.init.normal_(weight, std=0.5 if weight.dim() == 1 else 0.1)
    fused, ids = deepcopy(plain), torch.arange(12)[None]

    fuse_norms(fused)

    def results(model):
        output = model(ids, labels=ids)
        output.loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()} | {"logits": output.logits}

    assert sum(type(part) is nn.RMSNorm for part in fused.modules()) == count
    torch.testing.assert_close(results(fused), results(plain))


def test_the_short_norm_of_a_cpu_has_the_plain_ones_values_and_gradients():
    plain = LlamaRMSNorm(16, eps=0.1)
    plain.weight.data.normal_()
    shorten_norms(short := deepcopy(plain))
    states, upstream = torch.randn(2, 5, 3, 16).transpose(1, 2).requires_grad_(), torch.randn(2, 3, 5, 16)

    outputs = [norm(states) for norm in (short, plain)]
    gradients = [
        torch.autograd.grad(out, (states, norm.weight), upstream)
        for out, norm in zip(outputs, (short, plain), strict=True)
    ]
    assert outputs[0].grad_fn.name() == "RMSNormBackward"
    torch.testing.assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]))
