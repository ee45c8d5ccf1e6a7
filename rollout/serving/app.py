"""The HTTP side of the endpoint: keys, limits, routes and errors, served by uvicorn on a thread."""

import asyncio
import resource
import socket
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rollout.serving.episode import Episode
from rollout.serving.policy import ServedPolicy
from rollout.serving.requests import ChatRequest, GenerateRequest, Refusal
from rollout.serving.responses import Json, as_events

MAX_BODY_BYTES = 1 << 24
_OPEN_FILES = 1 << 16
_IDLE_SECONDS = 3600  # longer than clients keep a connection, so that none is closed just as it is used again
_ROUTES = "It has POST /v1/chat/completions, GET /v1/models and POST /inference/v1/generate."


class HttpServer:
    """It takes connections as soon as it is made. `episodes` are the open ones, by their keys."""

    def __init__(self, policy: ServedPolicy, episodes: Mapping[str, Episode]) -> None:
        _allow_more_files()
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.url = "http://{}:{}".format(*self._socket.getsockname())
        config = uvicorn.Config(
            _make_app(policy, episodes),
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], name="volley-http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        if threading.current_thread() is not self._thread:  # a finalizer may run on any
            self._thread.join(5)
            self._socket.close()


def _make_app(policy: ServedPolicy, episodes: Mapping[str, Episode]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    def episode_of(request: Request) -> Episode:
        if episode := episodes.get(request.headers.get("authorization", "").partition(" ")[2]):
            return episode
        message = "This key belongs to no open episode. Pass `episode.api_key`, which ends with its episode."
        raise Refusal(message, code="invalid_api_key", status=401)

    async def answer(request: Request, kind: Any, serve: Callable[[Episode, Any], Awaitable[Json]]) -> Response:
        episode = episode_of(request)
        body = _parsed(kind, await _read(request))
        try:
            whole = await _while_connected(request, serve(episode, body))
        except (Refusal, ClientDisconnect):
            raise
        except Exception as error:
            episode.error = episode.error or error
            raise Refusal(f"The sampler failed. {type(error).__name__}: {error}", status=500) from error
        if body.stream:
            return Response(as_events(whole, body.stream_options.include_usage), media_type="text/event-stream")
        return JSONResponse(whole)

    # These read their own bodies, so they do without what `app.post` adds to each request's time.
    app.add_route("/v1/chat/completions", partial(answer, kind=ChatRequest, serve=policy.chat), ["POST"])
    app.add_route("/inference/v1/generate", partial(answer, kind=GenerateRequest, serve=policy.generate), ["POST"])

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        episode_of(request)
        return JSONResponse(policy.models())

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse(refusal.body, refusal.status, {"x-should-retry": "false"})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"The endpoint has no {request.method} {request.url.path:.80}. {_ROUTES}"
        return await refuse(request, Refusal(message, status=error.status_code))

    @app.exception_handler(ClientDisconnect)
    async def nobody_waits(*_: Any) -> Response:
        return Response(status_code=499)

    return app


async def _read(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            message = f"The request is larger than the limit of {MAX_BODY_BYTES} bytes."
            raise Refusal(message, code="request_too_large", status=413)
    return body


def _parsed(kind: Any, body: bytearray) -> Any:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:200] or None
        if first["type"] == "extra_forbidden":
            raise Refusal(f"`{param}` is not supported. Leave it out.", param, "unsupported_parameter") from error
        raise Refusal(f"{f'`{param}`' if param else 'The request'} is not valid. {first['msg']}.", param) from error


async def _while_connected(request: Request, work: Awaitable[Json]) -> Json:
    """A client that has given up will never see the reply, so that is neither finished nor trained on."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _allow_more_files() -> None:
    """Each open request takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
