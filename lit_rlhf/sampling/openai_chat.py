"""Turns the requests of OpenAI's chat API into the turns of one episode.

- The first request's messages and tools are the prompt. They get the same room as an environment's.
- An episode is one conversation that only grows. A request that rewrites the history, as a summary does, or that begins
  a second conversation, is refused with status 400. A repeated request gets the same reply, and its third repeat ends
  the episode.
- `stop`, `max_tokens` and `stream` work, though a stream comes in one piece. The run's temperature, top-p and top-k
  apply whatever the request says, and `tool_choice` and `response_format` are not enforced. The Responses API is not
  served.
- When tokens or turns run out, the request fails with `context_length_exceeded`. If the agent lets that error pass, the
  episode is scored as it stands.
"""

import asyncio
import json
import time
import uuid
from contextlib import suppress
from typing import Any

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.between_turns import tool_call
from lit_rlhf.prompts.columns import read_message
from lit_rlhf.prompts.tool_column import row_tools
from lit_rlhf.rollout import Messages
from lit_rlhf.sampling.chat_turns import ChatTurns
from lit_rlhf.sampling.episode import Episode, OutOfTokens
from lit_rlhf.tools.functions import Outcome
from lit_rlhf.tools.parsing import Parsed

Json = dict[str, Any]
MOST_REPEATS = 2  # of one request, as many as the client's own retries


class Chat:
    """The agent sends the whole conversation each time. Only its new messages are tokenised."""

    def __init__(self, episode: Episode, chat_turns: ChatTurns) -> None:
        self.episode, self.chat_turns = episode, chat_turns
        self.is_spent = False  # whether a request was refused as the episode can go no further
        self._sent: Messages | None = None  # in the last request
        self._reply: asyncio.Task[Json] | None = None
        self._replied_at, self._repeats = 0.0, 0

    async def complete(self, request: Any) -> Json:
        messages = _read_messages(request)
        self._repeats = self._repeats + 1 if messages == self._sent else 0
        if self._repeats > MOST_REPEATS:
            self.is_spent = True
            raise UsageError(
                "An episode has one reply to each request. To get another, add a message that asks for it."
            )
        if not self._repeats:  # or else the client is trying again, and gets the same reply
            if self._reply is not None and not self._reply.done():
                raise UsageError("An episode is one conversation. Await each chat completion before the next.")
            stop, limit = _read_options(request)
            self._take(messages, row_tools(request, "The request"))
            self._sent, self._reply = messages, asyncio.create_task(self._speak(request.get("model"), stop, limit))
        assert self._reply is not None
        return await asyncio.shield(self._reply)

    async def close(self) -> None:
        if self._reply is not None:
            self._reply.cancel()
            await asyncio.gather(self._reply, return_exceptions=True)

    def _take(self, messages: Messages, tools: Any) -> None:
        if tools:
            self.chat_turns.parser.require_format()
        if self._sent is None or self._reply is None:
            self.episode.set_prompt(messages, tools)
            return
        reply = self._reply.result()["choices"][0]["message"]
        count = len(self._sent)
        old, echo, new = messages[:count], messages[count : count + 1], messages[count + 1 :]
        if old != self._sent or not new or not _is_echo(echo[0], reply):
            raise UsageError(
                "An episode is one conversation, which only grows: each request must hold the last one's messages, "
                "the reply to them, and then new ones. Send other requests, such as for a summary, to another model."
            )
        calls = {call["id"]: call["function"] for call in reply.get("tool_calls") or ()}
        seconds, notes = time.perf_counter() - self._replied_at, []
        for at, message in enumerate(new):
            call = calls.get(message.get("tool_call_id")) if message["role"] == "tool" else None
            notes.append({**call, "seconds": seconds, "error": None} if call else {})
            new[at] = {"name": call["name"], **message} if call else message
        self.chat_turns.add_replies(self.episode, new, notes)

    async def _speak(self, model: Any, stop: list[str], limit: int | None) -> Json:
        read = len(self.episode.prompt.ids) + len(self.episode.ids)
        try:
            turn, said = await self.chat_turns.generate(self.episode, stop, limit)
        except OutOfTokens:
            self.is_spent = True
            raise UsageError("The episode has used up data.max_new_tokens or data.max_turns.") from None
        self._replied_at = time.perf_counter()
        if said.problem:  # the agent gets it as plain text, as from any server
            self.episode.transcript.append(
                {"role": "tool", "text": said.problem, **Outcome("", "", error="malformed").note}
            )
        reason = "length" if turn.truncated else "tool_calls" if said.calls else "stop"
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": str(model),
            "choices": [{"index": 0, "message": self._message(said, stop), "finish_reason": reason}],
            "usage": {"prompt_tokens": read, "completion_tokens": len(turn.ids), "total_tokens": read + len(turn.ids)},
        }

    def _message(self, said: Parsed, stop: list[str]) -> Json:
        content = said.content
        for each in stop:  # which OpenAI leaves out
            content = content.partition(each)[0]
        calls = [
            # Nine characters, as Mistral's templates want, and the same in every run.
            tool_call(call.name, json.dumps(call.arguments, default=str), f"c{self.episode.turns:04}n{at:03}")
            for at, call in enumerate(said.calls)
        ]
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        more = {"tool_calls": calls, "reasoning_content": said.reasoning}
        return message | {key: value for key, value in more.items() if value}


def as_events(reply: Json) -> str:
    """The reply as a stream, which has it all in one piece."""
    (choice,) = reply["choices"]
    calls = [{"index": at, **call} for at, call in enumerate(choice["message"].get("tool_calls") or ())]
    delta = choice["message"] | ({"tool_calls": calls} if calls else {})
    piece = {"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}
    return f"data: {json.dumps(reply | {'object': 'chat.completion.chunk', 'choices': [piece]})}\n\ndata: [DONE]\n\n"


def _read_messages(request: Any) -> Messages:
    given = request.get("messages") if isinstance(request, dict) else None
    messages = [read_message(each, "The request", "messages") for each in given] if isinstance(given, list) else []
    if not messages or not all(messages):
        raise UsageError("A request needs messages, each with a role and a content of text.")
    for message in messages:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        for call in message.get("tool_calls") or ():  # templates take arguments as a dict
            with suppress(TypeError, ValueError, KeyError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def _read_options(request: Json) -> tuple[list[str], int | None]:
    """The stop strings and the limit of tokens. The run's own options say how to sample."""
    stop, limit = request.get("stop") or [], request.get("max_completion_tokens") or request.get("max_tokens")
    stop = [stop] if isinstance(stop, str) else stop
    if request.get("n") not in (None, 1):
        raise UsageError("An episode is one conversation, so n must be 1. data.samples_per_prompt gives more.")
    if not (isinstance(stop, list) and all(each and isinstance(each, str) for each in stop)):
        raise UsageError("stop must be text, or a list of texts.")
    if not (limit is None or (isinstance(limit, int) and limit > 0)):
        raise UsageError(f"max_tokens must be a number above 0, not {limit!r:.40}.")
    for option, free in {"tool_choice": "auto", "response_format": {"type": "text"}}.items():
        if request.get(option) not in (None, free):
            warn(f"The agent's {option} is not enforced: the policy is trained on what it would say by itself.")
    return stop, limit


def _is_echo(sent: Json, reply: Json) -> bool:
    """Agents add and drop fields, and trim or extend the text, but must not put another answer in its place."""
    theirs, ours = (" ".join((message["content"] or "").split()) for message in (sent, reply))
    return sent["role"] == "assistant" and (theirs in ours or ours in theirs)
