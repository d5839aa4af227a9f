import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf.models.head import LazyLogits, token_stats
from lit_rlhf.models.sampling_mask import SamplingMask
from lit_rlhf.truncation import NO_TOKEN, TopKTopP


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1, 2)])
def test_values_and_gradients_match_the_plain_formulas(cap, used):
    torch.manual_seed(0)
    factors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 4), (11, 4), (11,))]
    reference, targets, mix = torch.randn(7, 11).double(), torch.randint(11, (7,)), torch.randn(3, 7)

    logits = torch.nn.functional.linear(*factors) * 1.5
    logprobs = ((logits if cap is None else cap * torch.tanh(logits / cap)) / 0.7).log_softmax(-1)
    plain = (
        logprobs[range(7), targets],
        -(logprobs.exp() * logprobs).sum(-1),
        (logprobs.exp() * (logprobs - reference.log_softmax(-1))).sum(-1),
    )
    chunked = token_stats(LazyLogits(*factors, 1.5, cap, 0.7), targets, 3, LazyLogits(reference))

    def gradients(stats):
        return torch.autograd.grad(sum((stats[index] * mix[index]).sum() for index in used), factors)

    torch.testing.assert_close(chunked[:3], plain)
    torch.testing.assert_close(gradients(chunked), gradients(plain))


def test_the_temperature_scales_the_logits():
    logits = LazyLogits(torch.tensor([[2.0, 0.0]]), temperature=0.5)
    assert float(token_stats(logits, torch.tensor([0]), 8).logprobs) == pytest.approx(-0.0181, abs=1e-4)


def test_entropy_has_its_gradient():
    logits = torch.tensor([[math.log(3), 0.0]], requires_grad=True)
    (-0.1 * token_stats(LazyLogits(logits), torch.tensor([0]), 8).entropy).backward()
    assert logits.grad[0].tolist() == pytest.approx([0.0206, -0.0206], abs=1e-4)


@pytest.mark.parametrize("truncation", [None, TopKTopP(top_k=50)])
def test_no_tensor_exceeds_one_chunk_of_logits(truncation):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    states, weight = torch.randn(2048, 16, requires_grad=True), torch.randn(32768, 16, requires_grad=True)
    targets, listed = torch.randint(32768, (2048,)), torch.tensor([[3, 9], [NO_TOKEN] * 2] * 1024)
    mask = truncation and SamplingMask(truncation, targets, listed)
    with Largest() as largest:
        stats = token_stats(LazyLogits(states, weight), targets, 128, mask=mask)
        (stats.sampler_logprobs + stats.entropy).sum().backward()

    assert largest.size == 16 * 2**20


def test_top_k_renormalises_only_the_samplers_logprob():
    logits = LazyLogits(torch.tensor([[0.5, 0.3, 0.2]]).log().requires_grad_())
    stats = token_stats(logits, torch.tensor([0]), 8, mask=SamplingMask(TopKTopP(top_k=2), torch.tensor([0])))

    assert (stats.logprobs.exp().item(), stats.sampler_logprobs.exp().item()) == pytest.approx((0.5, 0.625))


@pytest.mark.parametrize("lists", [False, True])
def test_under_a_mask_the_logprob_and_its_gradient_are_a_masked_log_softmaxs(lists):
    torch.manual_seed(0)
    rows, truncation = 300, TopKTopP(0.8, 6)
    factors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((rows, 4), (11, 4), (11,))]
    logits, targets, mix = torch.nn.functional.linear(*factors) / 0.7, torch.randint(11, (rows,)), torch.randn(rows)

    inside, listed = truncation(logits.softmax(-1)) > 0, torch.full((rows, 4), NO_TOKEN, dtype=torch.int32)
    for row in range(0, rows, 2) if lists else ():  # sets that the trainer's own ranking would not give
        ids = torch.randperm(11)[: 1 + row // 2 % 4]
        inside[row], listed[row, : len(ids)], targets[row] = torch.isin(torch.arange(11), ids), ids, ids[-1]
    inside[range(rows), targets] = True
    masked = logits.masked_fill(~inside, -math.inf).log_softmax(-1)[range(rows), targets]
    mask = SamplingMask(truncation, targets, listed if lists else None)
    stats = token_stats(LazyLogits(*factors, temperature=0.7), targets, 200, mask=mask)

    torch.testing.assert_close(stats.sampler_logprobs, masked)
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    found, expected = ((each * mix).sum() for each in (stats.sampler_logprobs + stats.entropy, masked + entropy))
    torch.testing.assert_close(torch.autograd.grad(found, factors), torch.autograd.grad(expected, factors))


def test_a_mask_that_the_trainer_finds_impossible_leaves_all_finite():
    logits, target = torch.tensor([[0.0, -500.0, -501.0]], requires_grad=True), torch.tensor([1])
    mask = SamplingMask(TopKTopP(top_k=2), target, torch.tensor([[1, 2]]))
    (logprob := token_stats(LazyLogits(logits), target, 8, mask=mask).sampler_logprobs).backward()
    assert logprob.isfinite() and logits.grad.isfinite().all()


def test_a_head_without_a_bias_adds_up_its_gradient_over_micro_batches():
    torch.manual_seed(0)
    states, weight, targets = torch.randn(5, 4), torch.nn.Parameter(torch.randn(7, 4)), torch.randint(7, (5,))
    (expected,) = torch.autograd.grad((states @ weight.T).log_softmax(-1)[range(5), targets].sum(), weight)

    for rows in (slice(0, 3), slice(3, 5)):
        token_stats(LazyLogits(states[rows], weight), targets[rows], 2).logprobs.sum().backward()

    torch.testing.assert_close(weight.grad, expected)


def test_bf16_gradients_stay_exact_over_many_chunks():
    torch.manual_seed(0)
    states, targets = torch.randn(1024, 8).bfloat16(), torch.randint(16, (1024,))
    head = [torch.nn.Parameter(torch.randn(shape).bfloat16()) for shape in ((16, 8), (16,))]
    exact = [part.detach().float().requires_grad_() for part in head]

    token_stats(LazyLogits(states, *head), targets, 2).logprobs.sum().backward()
    token_stats(LazyLogits(states.float(), *exact), targets, 1024).logprobs.sum().backward()

    for ours, theirs in zip(head, exact, strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.004 * theirs.grad.norm()


def test_half_precision_factors_give_fp32_logits():
    logits = LazyLogits(torch.ones(1, 2), torch.ones(3, 2)).to(torch.bfloat16)
    assert (logits.states.dtype, logits.weight.dtype, logits[:].dtype) == (
        torch.bfloat16,
        torch.bfloat16,
        torch.float32,
    )


def test_a_kl_that_the_loss_ignores_costs_nothing_in_the_backward_pass():
    reads = []

    class Watched(LazyLogits):
        def __getitem__(self, rows):
            reads.append(rows)
            return super().__getitem__(rows)

    logits = LazyLogits(torch.zeros(1, 2, requires_grad=True))
    token_stats(logits, torch.tensor([0]), 8, Watched(torch.ones(1, 2))).logprobs.backward()
    assert len(reads) == 1


def test_a_forbidden_token_has_no_probability_and_no_gradient():
    logits = torch.tensor([[math.log(3), 0.0, -math.inf]], requires_grad=True)
    stats = token_stats(LazyLogits(logits), torch.tensor([0]), 8)
    (-0.1 * stats.entropy).backward()

    assert stats.logprobs.exp().item() == pytest.approx(0.75)
    assert logits.grad[0].tolist() == pytest.approx([0.0206, -0.0206, 0], abs=1e-4)
