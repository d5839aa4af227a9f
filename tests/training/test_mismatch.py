from types import SimpleNamespace

import pytest
import torch

from lit_rlhf.algorithms.kl import k3
from lit_rlhf.models.head import LazyLogits, token_stats
from lit_rlhf.models.sampling_mask import SamplingMask
from lit_rlhf.rollout import Origin
from lit_rlhf.training.mismatch import MismatchAlarm
from lit_rlhf.truncation import TopKTopP


def engine_kl(truncation, sampler, trainer):
    """Its expectation over what the sampler draws."""
    kept = truncation(torch.tensor([sampler]))[0]
    drawn = kept.nonzero()[:, 0]
    probs, kept = torch.tensor([trainer] * len(drawn)), kept[drawn] / kept.sum()
    stats = token_stats(LazyLogits(probs.log()), drawn, 8, mask=SamplingMask(truncation, drawn))
    return float(kept @ k3(kept.log(), stats.sampler_logprobs))


@pytest.mark.parametrize(
    ("truncation", "before", "after"),
    [
        (TopKTopP(top_p=0.9), [0.9001, 0.09, 0.0099], [0.8999, 0.09, 0.0101]),
        (TopKTopP(top_k=2), [0.4, 0.3001, 0.2999], [0.4, 0.2999, 0.3001]),
    ],
)
def test_under_overlap_a_tiny_step_that_changes_the_kept_tokens_is_no_alarm(truncation, before, after):
    def check(kl, is_stale):
        rollout = SimpleNamespace(origin=Origin(is_stale=is_stale, staleness=int(is_stale)), truncation=truncation)
        return MismatchAlarm(None).check(kl, rollout, torch.float32)

    kl = engine_kl(truncation, before, after)
    assert check(kl, is_stale=True)
    with pytest.warns(UserWarning, match="float32 allows"):
        assert not check(kl, is_stale=False)
    with pytest.warns(UserWarning, match="a staleness of 1 allows"):
        assert not check(engine_kl(truncation, before, [0.2, 0.7, 0.1]), is_stale=True)


@pytest.mark.parametrize(("lag", "limit"), [(1, 0.02), (4, 0.02 * 16), (6, 0.02 * 16), (7, 0.02 * 14**2)])
def test_the_limit_follows_the_steps_that_the_sampler_lags_by(lag, limit):
    alarm, rollout = MismatchAlarm(None), SimpleNamespace(origin=Origin("E", is_stale=True, staleness=lag))
    rollout.truncation = TopKTopP()
    alarm.step_kls.extend([0.1, *[0.0] * 4, *[0.001] * 4])
    assert alarm.allowance(rollout, torch.float32)[0] == pytest.approx(1e-4 + limit)
