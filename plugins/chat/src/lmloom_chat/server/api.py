"""Where the server listens, whom it lets in, its routes, and their errors in OpenAI's format."""

import contextlib
import hmac
import ipaddress
import json
import socket
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import lmloom
from lmloom_chat.server.protocol import BODY_BYTES, Asked, ChatCompletion, Completion, Refusal
from lmloom_chat.server.replies import Exchange
from lmloom_chat.server.service import Service

_CONNECTIONS = 1024


def listen(host: str, port: int, key: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (key or _is_loopback(str(address[0]))):
            raise lmloom.LmloomError(
                f"other machines could reach {host}, so it needs --api-key or LMLOOM_API_KEY"
            )
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise lmloom.LmloomError(f"cannot listen on {host}, port {port}: {reason}") from None


def serve(service: Service, listener: socket.socket, host: str, key: str | None) -> None:
    address, port, *_ = listener.getsockname()
    batcher, guard = service.batcher, _guard(host if _is_loopback(address) else None, key)
    config = uvicorn.Config(
        application(service, guard), log_level="warning", ws="none", lifespan="off"
    )
    config.limit_concurrency, server = _CONNECTIONS, uvicorn.Server(config)

    def answer() -> None:
        try:
            server.run([listener])
        finally:
            batcher.stop()

    # The model stays on this thread. On another, torch would start a second set of its own, and
    # with more threads than cores they sleep between products.
    threading.Thread(target=answer, daemon=True).start()
    shown = f"[{address}]" if ":" in address else address
    url = f"http://{shown}:{port}/v1"
    print(f"Serving {service.name} at {url}. Ctrl-C stops it.", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        batcher.run()


def _guard(local_name: str | None, key: str | None) -> Callable[[Request], None]:
    """A web page can reach loopback under a name of its own, which the Host header then shows."""

    def admit(request: Request) -> None:
        if local_name and not _is_local(request.headers.get("host", ""), local_name):
            raise Refusal(403, "this server answers only to localhost", code="invalid_host")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not key or request.scope["path"] == "/health":  # Monitors have no key.
            return
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.encode("latin-1"), key.encode()
        ):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    return admit


def _is_local(header: str, own: str) -> bool:
    try:
        name = urllib.parse.urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    return name in ("localhost", own.lower()) or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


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
