"""The task of lockers.py, played by an agent that knows only the `openai` client: python examples/lockers_agent.py"""

import json
import sys

from lockers import Lockers, train
from openai import AsyncOpenAI
from transformers.utils import get_json_schema


async def agent(client, messages, lockers):
    """It would run as it is against any OpenAI-compatible server."""
    tools = [get_json_schema(lockers.look_up)]
    while True:
        reply = await client.chat.completions.create(model="policy", messages=messages, tools=tools)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            try:
                result = lockers.look_up(**json.loads(call.function.arguments))
            except (TypeError, KeyError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def play(episode):
    lockers = Lockers()
    episode.columns["is_right"] = False  # in case the agent runs out of turns or tokens
    messages = [*episode.prompt.content[:-1], {"role": "user", "content": lockers.reset(episode.columns["seed"])}]
    async with AsyncOpenAI(base_url=await episode.address(), api_key="none") as client:
        answer = await agent(client, messages, lockers)
    episode.columns["is_right"] = lockers.codes[lockers.wanted] in answer


def gave_the_code(is_right=False):
    return float(is_right)


if __name__ == "__main__":
    train(*sys.argv[1:], rollout_function=play, rewards=[gave_the_code])
