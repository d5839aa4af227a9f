import math
from dataclasses import replace

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.callbacks import SamplerGuard, recommended
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.engines import TorchEngine
from tests.callbacks.scripted import play, rows_of, told, trace
from tests.tiny import variety

GRPO = {"algorithm": "grpo", "kl_coef": 0}


def rows(gap, lag=0, dropped=0):
    columns = {"kl/engine": gap, "sampling/max_staleness": lag, "actor/dropped_fraction": dropped}
    return rows_of(columns | {"kl/engine_limit": 0.01})


def test_it_tightens_once_on_a_gap_that_lasts():
    tolerated, events = trace(SamplerGuard(), "tolerated", rows([0.001, 0.3, 0.001, math.nan, 0.01, 0.02, 0.04]))
    assert tolerated == pytest.approx([0] * 5 + [0.1] * 2) and events == [6]


@pytest.mark.parametrize(
    ("gaps", "lag", "baseline"),
    [([0.001, 0.3, 0.3], 0, "all"), ([0.001, 0.01, 0.3], 0, None), ([0.001, 0.3, 0.3], 2, None), ([0.3, 0.3], 0, None)],
)
def test_only_a_sampler_that_changes_at_a_stroke_brings_a_new_baseline(gaps, lag, baseline):
    (event,) = replay([SamplerGuard()], list(enumerate(rows(gaps, lag), 1)), 9)
    assert event.new_baseline == baseline


def test_a_sampler_beyond_repair_is_left_to_end_the_run():
    assert trace(SamplerGuard(), "tolerated", rows([5.0] * 3)) == ([0] * 3, [])


@pytest.mark.parametrize(("gap", "dropped"), [(0.1, 0), (0.001, 0.5)])
def test_it_halves_the_staleness_and_waits_for_batches_that_show_it(gap, dropped):
    limits, _ = trace(SamplerGuard(1), "staleness", rows(gap, [4] * 5 + [2] * 3 + [1] * 3 + [0] * 4, dropped))
    assert limits == [None] * 2 + [2] * 5 + [1] * 3 + [0] * 5


def test_it_gives_the_staleness_back_and_waits_longer_after_a_relapse():
    gaps, lags = [0.1] * 3 + [0] * 2 + [0.1] * 3 + [0] * 4, [2] * 3 + [1] * 2 + [2] * 3 + [1] * 4
    limits, events = trace(SamplerGuard(1, recover_after=2), "staleness", rows(gaps, lags))
    assert limits == [None, None, 1, 1, None, None, None, 1, 1, 1, 1, None] and events == [3, 5, 8, 12]


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_it_is_silent_in_another_trainers_log_and_in_anybodys_module(tmp_path):
    columns = {"kl/engine": [0.1] * 6}
    assert not list(replay([SamplerGuard()], list(enumerate(rows_of(columns), 1)), 6))
    play(tmp_path, [SamplerGuard()], columns)
    assert not told(tmp_path)


class Skewed(TorchEngine):
    """In half precision, it claims each token to be less likely than it is, by `shifts` nats, a batch each."""

    def __init__(self, *shifts):
        super().__init__()
        self.shifts = [0, *shifts]

    def load_weights(self, weights):
        self.dtype, self.shifts = torch.float32, self.shifts[1:] or self.shifts
        super().load_weights(weights)
        self.dtype = torch.bfloat16

    def generate(self, requests, sampling):
        completions = super().generate(requests, sampling)
        return [replace(done, logprobs=tuple(p - self.shifts[0] for p in done.logprobs)) for done in completions]


@pytest.mark.filterwarnings("ignore:Skewed and the trainer disagree")
def test_a_steady_gap_no_longer_ends_the_run_and_a_resume_keeps_that(fit):
    def train(**options):
        data = {"engine": Skewed(0.2), "rewards": [variety]}
        return fit(model=GRPO, data=data, callbacks=recommended(), **options)

    run = train(max_steps=3)
    assert [step for step, reason in told(run.folder) if "tighten" in reason] == [2]
    with pytest.warns(UserWarning, match="keeps a tight correction"):
        run = train(folder=run.folder, ckpt_path="last", max_steps=5)
    assert run.column("kl/engine_limit") == pytest.approx([0.01] * 2 + [5 * (math.expm1(0.2) - 0.2)] * 3, rel=1e-3)
    assert len(run.column("actor/grad_norm")) == len(run.column("actor/dropped_fraction")) == 3


@pytest.mark.filterwarnings("ignore:Skewed and the trainer disagree")
def test_a_gap_that_goes_on_growing_still_ends_it(fit):
    with pytest.raises(UsageError, match=r"where the tight correction allows 0\.11.*missed a weight update"):
        fit(model=GRPO, data={"engine": Skewed(0, 0.2, 0.2, 0.6)}, callbacks=[SamplerGuard()], max_steps=9)


def test_it_lowers_a_live_runs_staleness_and_a_resume_keeps_that(fit):
    def train(**options):
        data = {"max_staleness": 2, "rewards": [variety], "prompts_per_iteration": 2}
        return fit(model=GRPO, data=data, callbacks=[SamplerGuard(1, lower_above=1e-9)], **options)

    run = train(max_steps=12)
    lags = run.column("sampling/max_staleness")
    assert run.data.max_staleness == 0 and max(lags) > 0 and lags[-1] == 0
    with pytest.warns(UserWarning, match="keeps max_staleness at 0"):
        assert train(folder=run.folder, ckpt_path="last", max_steps=13).data.max_staleness == 0
