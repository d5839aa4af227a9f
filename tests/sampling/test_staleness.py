"""Sampling ahead of the trainer, and drawing prompts by difficulty."""

import threading

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import RolloutDataModule, UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import Completion, Sampling, TorchEngine, VLLMEngine
from lit_rlhf.engines.dispatch import Dispatcher, StreamingEngine
from lit_rlhf.errors import EngineError
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import TrainingBatches
from lit_rlhf.prompts.difficulty import Difficulty
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt
from lit_rlhf.sampling.agent_loop import AgentLoop, EpisodeStart
from lit_rlhf.sampling.collector import Lookahead, RankBatch
from tests.sampling.scripted import CPU, Scripted, byte_tokenizer, collector_for
from tests.sampling.test_turns import TOOLS
from tests.tiny import CrashAt, CrashError, variety

GRPO = {"algorithm": "grpo", "actor_lr": 3e-3}
AHEAD = {"max_staleness": 2, "samples_per_prompt": 3, "prompts_per_iteration": 2, "rewards": [variety]}


class Watcher(Callback):
    """Keeps the rollouts, and the weights of each version. It lets the sampler finish all that it may."""

    def __init__(self):
        self.rollouts, self.weights = [], {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.rollouts.append(batch)
        self.weights[trainer.global_step] = {k: v.clone() for k, v in module.actor.lm.state_dict().items()}
        for job in trainer.datamodule._worker.collector._ahead.values():
            job.responses.result(60)

    @property
    def prompts(self):
        return [[prompt.origin for prompt in rollout.prompts] for rollout in self.rollouts]


@pytest.mark.parametrize("data", [{}, TOOLS])
def test_each_token_knows_the_weights_that_wrote_it(fit, data):
    watcher = Watcher()
    data = AHEAD | data | {"val_files": [{"prompt": "a b"}]}
    run = fit(model=GRPO, data=data, callbacks=[watcher], max_steps=5, val_check_interval=2, enable_checkpointing=False)

    assert run.column("sampling/max_staleness") == run.column("sampling/staleness") == [0, 1, 2, 2, 2]
    model, rollout = run.module.actor.lm, watcher.rollouts[-1]
    assert rollout.own_versions.tolist() == [2 if own else -1 for own in rollout.batch.loss_mask]
    model.load_state_dict(watcher.weights[2])
    for sample, theirs in zip(rollout.samples, rollout.engine_logprobs, strict=True):
        ids, own = sample.response_ids, list(sample.own_tokens)
        logits = model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1]
        torch.testing.assert_close(logits.log_softmax(-1)[range(len(ids)), ids][own], theirs[: len(ids)][own])
    assert run.column("kl/engine")[-1] > 1e-4


def test_a_rollback_discards_what_the_bad_weights_wrote_and_a_resume_keeps_its_place(fit, tmp_path):
    plain, first, second = Watcher(), Watcher(), Watcher()
    fit(model=GRPO, data=AHEAD | {"max_staleness": 0}, callbacks=[plain], max_steps=7, enable_checkpointing=False)
    options = {"model": GRPO, "data": AHEAD, "max_steps": 7, "folder": tmp_path / "ahead"}
    rollback = [Rollback(Above("step", 2.5, cooldown=99), lr_factor=1.0) for _ in range(2)]
    with pytest.raises(CrashError):
        fit(callbacks=[first, rollback[0], CrashAt(5)], checkpoint_every=1, **options)
    run = fit(callbacks=[second, rollback[1]], ckpt_path="last", **options)

    assert first.prompts[:4] + second.prompts == plain.prompts
    assert run.column("sampling/max_staleness") == [0, 1, 2, 0, 0, 1, 2]
    assert run.column("kl/engine")[3] < 1e-8


def test_a_lowered_bound_holds_at_once(fit):
    class Lower(Watcher):
        def on_train_batch_end(self, trainer, *_):
            trainer.datamodule.max_staleness = {3: 1, 5: 0}.get(trainer.global_step, trainer.datamodule.max_staleness)

    run = fit(model=GRPO, data=AHEAD, callbacks=[Lower()], max_steps=6, enable_checkpointing=False)
    lags = run.column("sampling/max_staleness")
    assert lags[:3] == [0, 1, 2] and max(lags[3:5]) == 1 and lags[5] == 0


def test_an_engine_that_fails_in_its_thread_ends_the_run_with_its_cause(fit):
    class Failing(TorchEngine):
        calls = 0

        def generate(self, requests, sampling):
            self.calls += 1
            if self.calls == 3:
                raise EngineError("The engine is gone.")
            return super().generate(requests, sampling)

    with pytest.raises(EngineError, match="The engine is gone"):
        fit(model=GRPO, data=AHEAD | {"engine": Failing()}, max_steps=5)


def test_an_engine_on_the_trainers_gpus_cannot_run_ahead():
    with pytest.raises(UsageError, match="use VLLMServerEngine"):
        RolloutDataModule([{"prompt": "a"}], engine=VLLMEngine(), max_staleness=1)


class Interrupted(Scripted, StreamingEngine, Dispatcher):
    """The request after the prompt "2" gets "ab" and is left open; any other gets "cde" at once."""

    runs_ahead = True

    def __init__(self, tokenizer):
        self.encode, self.open, self.is_holding = tokenizer.encode, [], threading.Event()

    def dispatcher(self):
        return self

    def advance(self, incoming):
        for pending in incoming:
            if list(pending.request.prompt) == self.encode("2"):
                self.open.append(pending)
                self.is_holding.set()
            else:
                ids = tuple(self.encode("cde"))[: pending.sampling.max_new_tokens]
                pending.completion.set_result(Completion(ids, (-2.0,) * len(ids), "length"))

    def abort(self):
        while self.open:
            self.open.pop().completion.set_result(Completion(tuple(self.encode("ab")), (-1.0, -1.0), "abort"))


@pytest.mark.parametrize(("stops", "text", "truncated"), [((), "abcd", True), (("bc",), "abc", False)])
def test_a_response_that_new_weights_cut_short_goes_on_under_them(stops, text, truncated):
    tokenizer = byte_tokenizer()
    engine, sampling = Interrupted(tokenizer), Sampling(4, stop_strings=stops)
    now, later = (
        RankBatch(at, [EpisodeStart(Prompt("", ids=tuple(tokenizer.encode(str(at)))), 0, sampling)]) for at in (1, 2)
    )
    with collector_for(engine, AgentLoop(PromptEncoder(tokenizer))) as collector:
        collector.collect(now, Stopwatch(CPU), 0, Lookahead([later], 1))
        assert engine.is_holding.wait(60)
        (response,) = collector.collect(later, Stopwatch(CPU), 1, Lookahead([], 1))

    assert (response.sample.response, response.sample.truncated) == (text, truncated)
    assert response.versions == ((0, 2), (1, len(text) - 2)) and response.logprobs == (-1, -1, -2, -2)[: len(text)]


def by_difficulty(count):
    batches = TrainingBatches([Prompt(str(row)) for row in range(count)], 10, seed=0, shuffle=True)
    batches.difficulty = Difficulty(count)
    return batches


def one_pass(batches):
    """A third of the prompts are never solved, a third always, and a third at times, on a scale from -1 to 1."""
    drawn = []
    for batch in batches:
        batches.advance()
        batches.difficulty.note(batch.rows, [[(-1, -1), (1, 1), (-1, 1)][row % 3] for row in batch.rows])
        drawn += list(batch.rows)
    return np.array(drawn)


def test_settled_prompts_come_a_fifth_as_often_from_the_second_pass_on():
    batches = by_difficulty(2100)
    assert sorted(one_pass(batches)) == list(range(2100))
    assert np.bincount(one_pass(batches) % 3) == pytest.approx([300, 300, 1500], rel=0.15)


def test_a_batch_that_was_known_ahead_stays_the_same_also_after_a_resume():
    batches, resumed = by_difficulty(30), by_difficulty(30)
    one_pass(batches)
    promised = list(batches.current(ahead=3).rows)
    batches.difficulty.note(range(30), [(-1, 1)] * 30)
    batches.advance(3)
    resumed.load_state_dict(batches.state_dict())

    assert list(batches.current().rows) == list(resumed.current().rows) == promised
    assert list(batches.current(ahead=3).rows) == list(resumed.current(ahead=3).rows)


def test_a_run_that_draws_by_difficulty_resumes_exactly(fit, tmp_path):
    def only_a_varies(prompt, response):
        return variety(response) if prompt == "a" else 0.0

    data = AHEAD | {"train_files": [{"prompt": word} for word in "abcd"], "rewards": [only_a_varies]}
    options = {"model": GRPO, "data": data | {"max_staleness": 0, "draw_by_difficulty": True}}
    whole, rest = Watcher(), Watcher()
    fit(callbacks=[whole], max_steps=6, enable_checkpointing=False, **options)
    fit(max_steps=3, folder=tmp_path / "halves", **options)
    fit(callbacks=[rest], max_steps=6, folder=tmp_path / "halves", ckpt_path="last", **options)

    assert rest.prompts == whole.prompts[3:]
    assert sum(prompt.content == "a" for rollout in whole.rollouts[2:] for prompt in rollout.prompts[::3]) > 2
