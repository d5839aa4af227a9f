"""An OpenAI-compatible address for each episode that asks for one."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache

from aiohttp import web

from lit_rlhf.errors import UsageError
from lit_rlhf.sampling.chat_turns import ChatTurns
from lit_rlhf.sampling.episode import Episode
from lit_rlhf.sampling.openai_chat import Chat, as_events

HOST = "127.0.0.1"
LARGEST_REQUEST = 2**26  # bytes
_BACKLOG = 4096  # a batch's agents all connect at once


class Endpoint:
    """One server for a rank, started when it is first needed. An episode's address holds a secret of its own."""

    def __init__(self, chat_turns: Callable[[], ChatTurns]) -> None:
        self._chat_turns = cache(chat_turns)
        self._chats: dict[str, Chat] = {}  # by secret
        self._secrets: dict[Episode, str] = {}
        self._port: asyncio.Future[int] | None = None

    async def open(self, episode: Episode) -> str:
        if self._port is None:
            self._port = asyncio.get_running_loop().create_future()
            self._server = asyncio.create_task(self._serve(self._port))
        if episode not in self._secrets:
            secret = self._secrets[episode] = secrets.token_urlsafe(24)
            self._chats[secret] = Chat(episode, self._chat_turns())
        return f"http://{HOST}:{await asyncio.shield(self._port)}/{self._secrets[episode]}/v1"

    @asynccontextmanager
    async def serving(self, episode: Episode) -> AsyncIterator[None]:
        """The address ends with the episode. An agent that fails on being told that it has no room left is done."""
        try:
            yield
        except Exception:
            if not (episode in self._secrets and self._chats[self._secrets[episode]].is_spent):
                raise
        finally:
            if episode in self._secrets:
                await self._chats.pop(self._secrets.pop(episode)).close()

    async def _serve(self, port: asyncio.Future[int]) -> None:
        app = web.Application(client_max_size=LARGEST_REQUEST)
        app.add_routes([web.route("*", "/{secret}/v1/{route:.*}", self._handle)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        try:
            await runner.setup()
            await web.TCPSite(runner, HOST, 0, backlog=_BACKLOG).start()
            port.set_result(runner.addresses[0][1])
            await asyncio.Event().wait()  # until the run's event loop closes
        except OSError as error:
            port.set_exception(UsageError(f"no address could be opened on {HOST}: {error}"))
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        chat, route = self._chats.get(request.match_info["secret"]), (request.method, request.match_info["route"])
        if chat is None:
            return _refusal(404, "This address belongs to no episode, or its episode has ended.")
        if route == ("GET", "models"):
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "lit-rlhf"}
            return web.json_response({"object": "list", "data": [model]})
        if route != ("POST", "chat/completions"):
            return _refusal(404, "An episode's address serves only chat completions.")
        try:
            body = await request.json()
            reply = await chat.complete(body)
        except ValueError as error:  # a UsageError, or a body that is no JSON
            return _refusal(400, str(error), "context_length_exceeded" if chat.is_spent else None)
        if body.get("stream"):
            return web.Response(text=as_events(reply), content_type="text/event-stream")
        return web.json_response(reply)


def _refusal(status: int, message: str, code: str | None = None) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "invalid_request_error", "code": code}}, status=status
    )
