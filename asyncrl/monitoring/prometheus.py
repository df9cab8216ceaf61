"""Prometheus' /metrics, and /healthz."""

import asyncio
import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.monitoring.exported import Collector
from asyncrl.transport.addresses import Address, parse_address
from asyncrl.transport.families import host_to_bind

_ANSWER_SECONDS = 5.0
Read = Callable[[], Awaitable[dict[str, Any]]]


def check_free(text: str) -> None:
    _listen(text, http.server.BaseHTTPRequestHandler).server_close()


@contextlib.asynccontextmanager
async def exporting(text: str | None, read: Read) -> AsyncIterator[None]:
    """Both pages ask the server, so a server whose loop is stuck is not healthy."""
    if text is None:
        yield
        return
    import prometheus_client

    loop = asyncio.get_running_loop()

    async def ask() -> dict[str, Any]:
        return await read()

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _ANSWER_SECONDS

        def do_GET(self) -> None:
            page = self.path.partition("?")[0]
            if page not in ("/metrics", "/healthz"):
                self.send_error(404)
                return
            try:
                stats = asyncio.run_coroutine_threadsafe(ask(), loop).result(_ANSWER_SECONDS)
            except Exception:
                self.send_error(503)
                return
            body = (
                b"ok\n"
                if page == "/healthz"
                else prometheus_client.generate_latest(Collector(stats))
            )
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    with _listen(text, Handler) as pages:
        threading.Thread(target=pages.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            await asyncio.to_thread(pages.shutdown)


def _listen(text: str, handler: type[socketserver.BaseRequestHandler]) -> socketserver.TCPServer:
    address: Address = parse_address(text.removeprefix("http://"))
    if address.scheme != "tcp":
        raise ConfigError(f"--metrics takes HOST:PORT, not {text!r}")

    class Pages(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    try:
        host = host_to_bind(address)
        Pages.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return Pages((host, address.port), handler)
    except OSError as error:
        raise ConfigError(
            f"cannot serve metrics on {text}: {error.strerror}; use another"
        ) from None
