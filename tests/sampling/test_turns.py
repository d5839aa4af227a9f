import asyncio
import gc
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf import RolloutDataModule, UsageError
from lit_rlhf.algorithms.advantages import gae
from lit_rlhf.engines import Sampling, TorchEngine, dispatch
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt
from lit_rlhf.sampling.multi_turn_config import MultiTurnConfig
from lit_rlhf.tools.toolbox import Toolbox
from lit_rlhf.training.advantages import AdvantageEstimation
from tests.sampling.scripted import Scripted, collect
from tests.tiny import (
    EOS,
    PROMPTS,
    ROOT,
    WORDS,
    Gradients,
    build_model,
    build_tokenizer,
    read_jsonl,
    read_metrics,
    variety,
)

A, B, K = map(WORDS.index, "abk")


async def with_tool(episode):
    """Turns and outputs of unequal length, with tools that finish in another order than they began."""
    while not episode.ids or episode.random.random() < 0.7:
        await episode.generate(stop=["b", "c"], max_new_tokens=3)
        await asyncio.sleep(episode.random.random() / 500)
        episode.add("k " * episode.random.randint(1, 2))
        episode.columns["tokens"] = len(episode.ids)


def variety_and_length(response, tokens=0):
    """It reads the column that `with_tool` adds."""
    return variety(response) + tokens / 10


TOOLS = {"rollout_function": with_tool, "rewards": [variety_and_length], "samples_per_prompt": 3, "max_new_tokens": 10}


def play(function, episodes=1, script=(A, B, EOS), limit=12, longest=99, tokenizer=None, iterations=1):
    """Against an engine that always says `script`. Gives the samples, and the engine's batches."""
    engine, encoder = Scripted(lambda _: script), PromptEncoder(tokenizer or build_tokenizer(), vocabulary=len(WORDS))
    agent_loop = MultiTurnConfig(function, Toolbox(None, None, None)).agent_loop(encoder, {EOS}, longest)
    prompts = [Prompt("c", columns={"row": row}, origin=f"row {row}", ids=(5,)) for row in range(episodes)]
    return collect(engine, agent_loop, prompts, Sampling(limit, frozenset({EOS})), longest, iterations), engine.batches


def test_each_turn_of_all_episodes_is_one_batch_of_the_very_ids_so_far(monkeypatch):
    monkeypatch.setattr(dispatch, "LEAST_PATIENCE", 60)

    async def function(episode):
        for _ in range(episode.columns["row"] + 1):
            turn = await episode.generate()
            assert (turn.text, turn.truncated) == ("a b", False)
            await asyncio.to_thread(int)
            episode.add([K])

    samples, batches = play(function, episodes=3)

    assert [len(requests) for requests, _ in batches] == [3, 2, 1]
    assert batches[1][0][0].prompt == (5, A, B, EOS, K)
    assert len({request.seed for requests, _ in batches for request in requests}) == 6
    assert (samples[1].response, samples[1].turns, samples[1].truncated) == (" a b k a b k", 2, False)
    assert samples[1].own_tokens == (True, True, True, False) * 2


@pytest.mark.parametrize(("longest", "calls"), [(99, 2), (9, 4)])
def test_an_episode_ends_at_its_limit_and_no_request_exceeds_the_engines(longest, calls):
    async def endless(episode):
        while True:
            await episode.generate()
            episode.add([K] * (1 + episode.columns["row"]))

    samples, batches = play(endless, episodes=3, script=(A, B, B, EOS), limit=8, longest=longest)

    assert [(len(sample.response_ids), sample.truncated) for sample in samples] == [(8, True)] * 3
    assert len(batches) == calls
    assert all(len(r.prompt) + sampling.max_new_tokens <= longest for requests, sampling in batches for r in requests)


@pytest.mark.parametrize("script", [(A, EOS), (A,)])
def test_a_message_goes_through_the_template_and_closes_the_answer_once(script):
    tokenizer = build_tokenizer()
    roles = "{% for m in messages %}{{ {'tool': 'l', 'user': 'j'}.get(m.role, 'm') }} {{ m.content }} </s> {% endfor %}"
    tokenizer.chat_template = roles + "{% if add_generation_prompt %}m{% endif %}"

    async def function(episode):
        await episode.generate()
        episode.add_message("tool", "k")

    (sample,), _ = play(function, script=script, tokenizer=tokenizer)
    assert tokenizer.decode(sample.response_ids) == "a </s> l k </s> m" and sum(sample.own_tokens) == len(script)


async def raises(episode):
    await episode.generate()
    episode.columns["share"] = 1 / (1 - episode.columns["row"])


async def silent(episode):
    episode.add("a")


async def branches(episode):
    await asyncio.gather(episode.generate(), episode.generate())


async def adds_unknown(episode):
    episode.add([99])


async def cancelled(episode):
    raise asyncio.CancelledError


async def returns_text(episode):
    return (await episode.generate()).text


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (raises, r"failed on row 1: ZeroDivisionError at .*test_turns.py, line \d+"),
        (silent, "write nothing"),
        (branches, "one sequence"),
        (adds_unknown, "token id 99"),
        (returns_text, "must return nothing"),
        (cancelled, "failed on row 0: CancelledError"),
    ],
)
def test_a_functions_mistake_is_named_once(function, cause, caplog):
    with pytest.raises(UsageError, match=cause):
        play(function, episodes=3)
    gc.collect(1)
    assert not caplog.records


def test_episodes_may_queue_for_a_lock_that_lasts_the_run_and_is_held_across_turns(monkeypatch):
    monkeypatch.setattr(dispatch, "LEAST_PATIENCE", 0.01)
    sandboxes = asyncio.Semaphore(2)

    async def function(episode):
        async with sandboxes:
            await episode.generate()
            episode.add(await asyncio.sleep(0.001, "k"))
            await episode.generate()

    assert [sample.response for sample in play(function, episodes=3, iterations=2)[0]] == [" a b k a b"] * 3


def test_a_function_that_cannot_work_is_refused_at_once():
    with pytest.raises(UsageError, match="async def"):
        RolloutDataModule(PROMPTS, rewards=[variety], rollout_function="tests.tiny.share_of_a")


def test_it_works_inside_a_running_event_loop_as_in_a_notebook():
    async def notebook():
        return play(raises)

    assert asyncio.run(notebook())[0][0].prompt.columns["share"] == 1


@pytest.mark.parametrize("algorithm", ["dr_grpo", "gspo"])
def test_the_gradient_is_that_of_a_plain_loop_over_the_policys_own_tokens(fit, tiny, algorithm):
    recorder = Gradients()
    model = {"algorithm": algorithm, "advantage": "dr_grpo", "loss_aggregation": "token-mean", "mini_batches": 1}
    run = fit(model=model | {"kl_coef": 0.3, "kl_estimator": "k2"}, data=TOOLS, callbacks=[recorder], max_steps=1)
    (rollout,) = recorder.rollouts
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    for parameter in policy.parameters():
        parameter.data *= 1.2

    def logprobs(model, sample):
        ids = sample.response_ids
        logits = model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids][list(sample.from_policy)]

    scores, losses = rollout.scores.view(4, 3), []
    for sample, advantage in zip(rollout.samples, (scores - scores.mean(1, keepdim=True)).flatten(), strict=True):
        own = logprobs(policy, sample)
        losses.append(-float(advantage) * own + 0.3 * (own - logprobs(reference, sample).detach()) ** 2 / 2)
    torch.cat(losses).mean().backward()

    expected = {f"actor.lm.{name}": parameter.grad for name, parameter in policy.named_parameters()}
    torch.testing.assert_close(recorder.updates[0], expected, atol=5e-6, rtol=1e-4)
    added = [token for s in rollout.samples for token, own in zip(s.response_ids, s.own_tokens, strict=True) if not own]
    assert set(added) == {K} and run.column("response/turns")[0] > 1.5
    assert run.column("response/tool_tokens") == pytest.approx([len(added) / 12])
    assert run.column("response/length") == pytest.approx([len(torch.cat(losses)) / 12])
    assert run.column("kl/engine")[0] < 1e-8


def test_the_score_lands_on_the_policys_last_token_and_gae_steps_over_a_tools(fit):
    async def function(episode):
        for _ in range(2):
            await episode.generate(max_new_tokens=1)
            episode.add("k k")

    recorder = Gradients()
    data = {"rollout_function": function, "rewards": [lambda response: 1.0], "prompts_per_iteration": 1}
    fit(model={"whiten_advantages": False}, data=data, callbacks=[recorder], max_steps=1)
    values = torch.tensor([0.2, 9, 9, 0.6, 9, 9])

    mask, advantages, returns = AdvantageEstimation(gae, 0.5, 0.5, whiten=False)(
        recorder.rollouts[0], values, values * 0
    )

    assert mask.tolist() == [True, False, False, True, False, False]
    assert returns.tolist() == pytest.approx([0.5 * (0.5 * 1 + 0.5 * 0.6), 0, 0, 1, 0, 0])
    assert advantages.tolist() == pytest.approx([0.2, 0, 0, 0.4, 0, 0])


def test_the_same_seed_gives_the_same_run_however_the_engine_batches(fit):
    options = {"model": {"algorithm": "remax"}, "enable_checkpointing": False}
    whole, single = (fit(data=TOOLS | {"engine": TorchEngine(batch_responses=size)}, **options) for size in (256, 5))

    rollouts = [read_jsonl(run.folder / "rollouts/step_000002.jsonl") for run in (whole, single)]
    assert rollouts[0] == rollouts[1] and len({row["response"] for row in rollouts[0]}) > 6


def test_the_calculator_example(tmp_path, monkeypatch):
    words = [*WORDS[:3], "<calc>6*7</calc>", "<calc>9**9**9</calc>", "<result>42</result>", "<result>error</result>"]
    policy = build_model(tmp_path / "policy", "qwen3", words)
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples/calculator.py"))

    example["main"](policy, 1)

    (run,) = (tmp_path / "runs").iterdir()
    text = " ".join(row["response"] for row in read_jsonl(run / "rollouts/step_000001.jsonl"))
    assert "<calc>6*7</calc> <result>42</result>" in text and "**9</calc> <result>error</result>" in text
    assert float(read_metrics(run)[0]["response/tool_tokens"]) > 0
    assert [example["calculate"](sum_) for sum_ in ("-(1 + 2) / 4", "1/0", "open('x')")] == ["-0.75", "error", "error"]
