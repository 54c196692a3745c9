"""The routes, and their errors in OpenAI's format."""

import json
import time
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import lmloom
from lmloom_chat.server.exchange import Exchange
from lmloom_chat.server.protocol import BODY_BYTES, Asked, ChatCompletion, Completion, Refusal
from lmloom_chat.server.service import Service


def application(service: Service, admit: Callable[[Request], None]) -> Starlette:
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "lmloom",
    }

    async def models(request: Request) -> Response:
        admit(request)
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def health(request: Request) -> Response:
        admit(request)
        return JSONResponse({"status": "ok"})

    def completing(kind: type[Asked]) -> Any:
        async def complete(request: Request) -> Any:
            admit(request)
            asked = await run_in_threadpool(kind.parse, await _body(request))
            return Exchange(service, asked, await run_in_threadpool(service.prompts, asked))

        return complete

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/completions", completing(Completion), methods=["POST"]),
        Route("/v1/chat/completions", completing(ChatCompletion), methods=["POST"]),
    ]
    errors = (Refusal, HTTPException, lmloom.LmloomError, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refused))


async def _body(request: Request) -> bytes:
    """A web page can post a form anywhere, but JSON only where the server allows it."""
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "send JSON, with the header Content-Type: application/json")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > BODY_BYTES:
            raise Refusal(413, f"the body may have at most {BODY_BYTES:,} bytes")
    return bytes(body)


def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail)
    elif isinstance(error, lmloom.LmloomError | ClientDisconnect):
        error = Refusal(400, str(error))
    refusal = error if isinstance(error, Refusal) else Refusal(500, "the server has failed")
    return Response(json.dumps(refusal.body), refusal.status, media_type="application/json")
