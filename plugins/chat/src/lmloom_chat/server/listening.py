"""Where the server listens, and whom it lets in."""

import contextlib
import hmac
import ipaddress
import socket
import sys
import threading
import urllib.parse
from collections.abc import Callable

import uvicorn
from starlette.requests import Request

import lmloom
from lmloom_chat.server.api import application
from lmloom_chat.server.protocol import Refusal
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
