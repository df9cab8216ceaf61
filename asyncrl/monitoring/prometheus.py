"""Prometheus' /metrics, /livez and /healthz.

Each page asks the server for a reading, so a server whose loop is blocked fails /livez. A server
that answers is healthy, unless a stall has left it stuck.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from asyncrl.client.client import Client
from asyncrl.concurrency.threads import in_thread, start_thread
from asyncrl.errors import ConfigError, Error
from asyncrl.log import one_line
from asyncrl.monitoring import status
from asyncrl.monitoring.exported import Collector
from asyncrl.monitoring.records import Reading
from asyncrl.monitoring.stalls import stalls_of
from asyncrl.transport.addresses import host_to_bind, parse_address

_ANSWER_SECONDS = 5.0
_SHUTDOWN_SECONDS = 0.05


def check_free(text: str) -> None:
    _listen(text).server_close()


@contextlib.asynccontextmanager
async def exporting(text: str | None, client: Client, stall_seconds: float) -> AsyncIterator[None]:
    """Serve the pages of the client's server at HOST:PORT, if that is given."""
    if text is None:
        yield
        return
    loop = asyncio.get_running_loop()

    def read() -> Reading:
        return asyncio.run_coroutine_threadsafe(status.read(client), loop).result(_ANSWER_SECONDS)

    with _listen(text) as server:
        server.set_app(_pages(read, stall_seconds))
        start_thread("metrics", server.serve_forever, _SHUTDOWN_SECONDS)
        try:
            yield
        finally:
            await in_thread("metrics", server.shutdown)


def _pages(read: Callable[[], Reading], stall_seconds: float) -> WSGIApplication:
    import prometheus_client  # Workers import this module, and never need it.

    def pages(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        def say(code: str, body: bytes) -> list[bytes]:
            respond(code, [("Content-Type", "text/plain; charset=utf-8")])
            return [body]

        if request["PATH_INFO"] not in ("/metrics", "/livez", "/healthz"):
            return say("404 Not Found", b"the pages are /metrics, /livez and /healthz\n")
        try:
            reading = read()
        except (Error, TimeoutError):
            return say("503 Service Unavailable", b"the server does not answer\n")
        stuck = [stall.text for stall in stalls_of(reading, stall_seconds) if stall.is_stuck]
        if request["PATH_INFO"] == "/healthz" and stuck:
            return say("503 Service Unavailable", f"{one_line(' '.join(stuck))}\n".encode())
        if request["PATH_INFO"] != "/metrics":
            return say("200 OK", b"ok\n")
        registry = prometheus_client.CollectorRegistry()
        registry.register(Collector(reading))
        return prometheus_client.make_wsgi_app(registry)(request, respond)

    return pages


class _QuietHandler(WSGIRequestHandler):
    timeout = _ANSWER_SECONDS

    def log_message(self, *_: Any) -> None:
        pass


def _listen(text: str) -> WSGIServer:
    address = parse_address(text.removeprefix("http://"))
    if address.scheme != "tcp":
        raise ConfigError(f"--metrics takes HOST:PORT, not {text!r}")

    class Pages(ThreadingMixIn, WSGIServer):
        daemon_threads = True

        def handle_error(self, *_: Any) -> None:
            """A scraper that goes silent or hangs up is not worth a log line."""

    try:
        host = host_to_bind(address)
        Pages.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return Pages((host, address.port), _QuietHandler)
    except OSError as error:
        raise ConfigError(
            f"cannot serve metrics on {text}: {error.strerror}; use another"
        ) from None
