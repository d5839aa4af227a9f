"""What every engine must do."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rlhf.engines import Request, Sampling, TorchEngine, VLLMEngine, VLLMServerEngine
from lit_rlhf.host import ModelSource
from lit_rlhf.models.weights import ModelWeights
from lit_rlhf.truncation import NO_TOKEN, Truncation
from tests.engines.server import KEY_VARIABLE
from tests.tiny import EOS

LONG = tuple(3 + number * 7 % 13 for number in range(70))  # over two blocks of vLLM's prefix cache
PROMPTS = [(3,), (4, EOS, 6, 7, 8, 9), LONG]
REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS * 4)]
OF_VLLM = [pytest.param(name, marks=pytest.mark.vllm) for name in ("VLLMEngine", "VLLMServerEngine")]


@pytest.fixture(scope="module", params=["TorchEngine", *OF_VLLM])
def started(request, tiny):
    if request.param == "TorchEngine":
        engine, folder = TorchEngine(), tiny("qwen3")
    elif request.param == "VLLMEngine":
        engine, folder = VLLMEngine(), request.getfixturevalue("vllm_policy")
    else:
        urls = [request.getfixturevalue("server").url] * 2
        engine, folder = VLLMServerEngine(urls, api_key_env=KEY_VARIABLE), request.getfixturevalue("vllm_policy")
    engine.check(ModelSource(folder), 100)
    engine.start(ModelSource(folder), torch.device("cpu"), 100)
    yield engine, folder
    engine.close()


@pytest.fixture
def model(started):
    return AutoModelForCausalLM.from_pretrained(started[1]).requires_grad_(False)


@pytest.fixture
def engine(started, model):
    started[0].load_weights(ModelWeights(model))
    return started[0]


def logits_of(model, prompt, ids):
    return model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]


def distribution(logits, temperature=1.0, top_k=16, top_p=1.0):
    probs = (logits / temperature).softmax(-1)
    order = probs.argsort(descending=True).tolist()[:top_k]
    kept = [token for at, token in enumerate(order) if probs[order[:at]].sum() < top_p * probs[order].sum()]
    return probs * torch.isin(torch.arange(16), torch.tensor(kept)) / probs[kept].sum()


def sampling(tokens, temperature=1.0, top_k=None, top_p=1.0, **stops):
    return Sampling(tokens, temperature=temperature, truncation=Truncation(top_p, top_k), **stops)


OPTIONS = [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}, {"temperature": 0.7, "top_k": 6, "top_p": 0.8}]


def assert_logprobs_match(engine, model, **options):
    for request, done in zip(REQUESTS, engine.generate(REQUESTS, sampling(5, **options)), strict=True):
        steps = zip(logits_of(model, request.prompt, done.ids), done.ids, strict=True)
        expected = [float(distribution(logits, **options)[token].log()) for logits, token in steps]
        assert list(done.logprobs) == pytest.approx(expected, abs=1e-4) and len(expected) == 5


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_logprobs_are_those_of_the_distribution_drawn_from(engine, model, options):
    assert_logprobs_match(engine, model, **options)


def test_it_lists_the_tokens_that_it_drew_from_where_they_fit(engine, model):
    options, fitting = {"temperature": 0.7, "top_p": 0.6}, set()
    completions = engine.generate(REQUESTS, replace(sampling(5, **options), list_width=5))

    for request, done in zip(REQUESTS, completions, strict=True):
        for logits, listed in zip(logits_of(model, request.prompt, done.ids), done.kept.tolist(), strict=True):
            kept = set(distribution(logits, **options).nonzero()[:, 0].tolist())
            assert set(listed) - {NO_TOKEN} == (kept if len(kept) <= 5 else set())
            fitting.add(len(kept) <= 5)
    assert fitting == {True, False}


def test_tokens_follow_that_distribution(engine, model):
    completions = engine.generate([Request((3,), seed) for seed in range(500)], sampling(1, **OPTIONS[-1]))

    counts = Counter(completion.ids[0] for completion in completions)
    expected = distribution(logits_of(model, (3,), (0,))[0], **OPTIONS[-1])
    assert [counts[token] / 500 for token in range(16)] == pytest.approx(expected.tolist(), abs=0.07)


def test_every_stop_id_ends_a_response_even_at_the_limit(engine):
    stops = frozenset({EOS, 7, 9})
    completions = engine.generate([Request((3,), seed) for seed in range(100)], sampling(3, 1.5, stop_ids=stops))

    for completion in completions:
        assert not stops & set(completion.ids[:-1])
        assert completion.finish_reason == ("stop" if completion.ids[-1] in stops else "length")
        assert completion.finish_reason == "stop" or len(completion.ids) == 3
    assert {completion.ids[-1] for completion in completions} >= stops
    assert any(len(completion.ids) == 3 and completion.finish_reason == "stop" for completion in completions)


def test_a_stop_string_ends_a_response_with_the_token_that_completes_it(engine, started):
    tokenizer, requests = AutoTokenizer.from_pretrained(started[1]), [Request((3,), seed) for seed in range(20)]
    free = [completion.ids for completion in engine.generate(requests, sampling(8, 2.0))]
    stops = (tokenizer.decode(free[0][2:4]), tokenizer.decode(free[1][4:5]))

    stopped = engine.generate(requests, sampling(8, 2.0, stop_strings=stops))

    for ids, completion in zip(free, stopped, strict=True):
        end = next((end for end in range(1, 9) if any(stop in tokenizer.decode(ids[:end]) for stop in stops)), None)
        assert (completion.ids, completion.finish_reason) == (ids[:end], "stop" if end else "length")


def test_temperature_zero_is_greedy(engine, model):
    for request, completion in zip(REQUESTS, engine.generate(REQUESTS, sampling(5, 0.0, top_k=2)), strict=True):
        assert list(completion.ids) == logits_of(model, request.prompt, completion.ids).argmax(-1).tolist()


def test_a_response_depends_on_its_seed_and_not_on_the_batch(engine):
    requests = [Request(request.prompt, 2**62 + request.seed) for request in REQUESTS]
    together = [completion.ids for completion in engine.generate(requests, sampling(8, 2.0))]

    assert [engine.generate([request], sampling(8, 2.0))[0].ids for request in requests[:3]] == together[:3]
    assert len(set(together)) == len(requests)
    assert engine.generate([], sampling(8)) == []


def test_new_weights_take_effect_on_a_prompt_seen_before(engine, model):
    engine.generate(REQUESTS, sampling(1))
    for parameter in model.parameters():
        parameter.data = parameter * 1.3
    engine.load_weights(ModelWeights(model))

    assert_logprobs_match(engine, model)
