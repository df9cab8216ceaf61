"""Prometheus' /metrics, and /healthz."""

import asyncio
import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.transport.addresses import Address, parse_address

_ANSWER_SECONDS = 5.0
_COUNTERS = frozenset(
    {"rows", "batches", "forward_seconds", "wait_seconds", "inserts", "samples"}
    | {"env_steps", "episodes", "updates", "env_errors"}
)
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
                else prometheus_client.generate_latest(_Figures(stats))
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


class _Figures:
    """A collector. Users' names only ever appear as label values."""

    def __init__(self, stats: dict[str, Any]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        stats, run = self._stats, self._stats["run"] or {}
        figures = {
            "clients": stats["clients"],
            "workers": run.get("workers"),
            "lag": run.get("lag"),
        }
        groups: list[tuple[str, dict[str, str], dict[str, Any]]] = [
            ("", {}, figures | run.get("progress", {})),
            ("store_", {}, stats["store"]),
        ]
        for kind, label in {"keys": "key", "queues": "queue", "replays": "replay"}.items():
            groups += [(f"{label}_", {label: name}, one) for name, one in stats[kind].items()]
        groups += [("jobs_", {"name": name}, one) for name, one in stats["jobs"].items()]
        families: dict[str, Any] = {}
        for prefix, labels, values in groups:
            for name, value in values.items():
                if isinstance(value, int | float):
                    family = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
                    full = f"asyncrl_{prefix}{name}"
                    if full not in families:
                        families[full] = family(full, full.replace("_", " "), labels=list(labels))
                    families[full].add_metric(list(labels.values()), value)
        yield from families.values()


def _listen(text: str, handler: type[socketserver.BaseRequestHandler]) -> socketserver.TCPServer:
    address: Address = parse_address(text.removeprefix("http://"))
    if address.scheme != "tcp":
        raise ConfigError(f"--metrics takes HOST:PORT, not {text!r}")

    class Pages(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if address.ipv6 else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        return Pages((address.host, address.port), handler)
    except OSError as error:
        raise ConfigError(
            f"cannot serve metrics on {text}: {error.strerror}; use another"
        ) from None
