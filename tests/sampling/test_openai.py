"""Agents that use the real `openai` client against an episode's own address."""

import asyncio
import json

import openai
import pytest
from transformers.utils import get_json_schema

from lit_rlhf import UsageError
from lit_rlhf.sampling import episode_loop
from tests.sampling.scripted import END, converse
from tests.sampling.test_tools import add, call

TURNS = [call("add", a=1, b=2) + call("add", a=3, b=4) + END, f"<think>Hm.</think>Seven.{END}"]
GO = {"role": "user", "content": "Go."}


def client_of(address):
    return openai.OpenAI(
        base_url=address, api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def ask(client, messages, stream=False, **options):
    request = {"model": "any", "messages": messages, "tools": [get_json_schema(add)], **options}
    if not stream:
        return client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request) as events:
        return events.get_final_completion().choices[0].message


def agent(client, stream=False):
    messages = [GO]
    while (message := ask(client, messages, stream, temperature=0)).tool_calls:
        messages.append(message)
        for each in message.tool_calls:
            result = add(**json.loads(each.function.arguments))
            messages.append(
                {"role": "tool", "tool_call_id": each.id, "content": [{"type": "text", "text": str(result)}]}
            )
    return message.content


def through_client(work, turns=TURNS, **options):
    async def function(episode):
        with client_of(await episode.address()) as client:
            episode.columns["result"] = await asyncio.to_thread(work, client)

    return converse(turns, function=function, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_gives_the_very_episode_that_the_tool_loop_does(stream):
    (expected,) = converse(TURNS, tools=[add])
    for sample in through_client(lambda client: agent(client, stream), rows=[{}] * 3):
        assert (sample.prompt.ids, sample.response_ids) == (expected.prompt.ids, expected.response_ids)
        assert sample.own_tokens == expected.own_tokens and sample.prompt.columns["result"] == "Seven."
        assert [entry.get("name") for entry in sample.transcript] == [None, "add", "add", None]


def test_an_address_serves_its_own_episode_and_only_while_that_runs():
    addresses = []

    async def function(episode):
        addresses.append(await episode.address())
        await episode.generate()
        for other in (addresses[-1].replace("/v1", "x/v1"), *addresses[:-1]):
            with pytest.raises(openai.NotFoundError, match="no episode"), client_of(other) as client:
                await asyncio.to_thread(ask, client, [GO])

    samples = converse([f"So.{END}"], [{}] * 2, function=function, most_episodes=1)
    assert len(set(addresses)) == 2 and all(each.startswith("http://127.0.0.1:") for each in addresses)
    assert [sample.turns for sample in samples] == [1, 1]


def test_a_request_that_is_sent_again_samples_nothing_new():
    (sample,) = through_client(lambda client: ask(client, [GO]) == ask(client, [GO]))
    assert sample.turns == 1 and sample.prompt.columns["result"]


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda client: (ask(client, [GO]), ask(client, [GO | {"content": "Sum it up."}])), "only grows"),
        (lambda client: ask(client, [GO], n=2), "n must be 1"),
        (lambda client: ask(client, []), "needs messages"),
        (lambda client: ask(client, [GO], max_tokens=-1), "max_tokens must be"),
        (lambda client: client.embeddings.create(model="any", input="a"), "only chat completions"),
    ],
)
def test_what_cannot_be_one_sequence_is_refused_with_its_cause(work, cause):
    with pytest.raises(UsageError, match=cause):
        through_client(work)


@pytest.mark.parametrize(("options", "truncated"), [({"limit": 150}, True), ({"max_turns": 1}, False)])
def test_an_agent_that_runs_out_of_room_ends_its_episode_and_not_the_run(options, truncated):
    (sample,) = through_client(agent, **options)
    assert (sample.turns, sample.truncated) == (1, truncated)


def test_an_agent_that_asks_until_it_likes_the_reply_ends_its_episode_and_its_malformed_call_is_counted():
    def insist(client):
        while not ask(client, [GO]).tool_calls:
            pass

    (sample,) = through_client(insist, [f"<tool_call>add{END}"])
    assert sample.turns == 1 and sample.transcript[-1]["error"] == "malformed"


def test_a_blocking_client_on_the_event_loop_is_named(monkeypatch):
    monkeypatch.setattr(episode_loop, "STALL_SECONDS", 0.1)

    async def function(episode):
        with client_of(await episode.address()) as client:
            ask(client, [GO], timeout=1)

    with pytest.warns(UserWarning, match="Use AsyncOpenAI"), pytest.raises(UsageError, match="APITimeoutError"):
        converse(TURNS, function=function)
