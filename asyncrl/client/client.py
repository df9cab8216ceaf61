"""The public face of a client."""

import asyncio
import contextlib
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

from asyncrl.client.announcements import Announcements
from asyncrl.client.connection import Connection
from asyncrl.client.jobs import JobsHandle
from asyncrl.client.model import ModelHandle
from asyncrl.client.queue import QueueHandle
from asyncrl.client.replay import ReplayHandle
from asyncrl.client.requests import Call, exchange, refuse, request
from asyncrl.client.router import Router
from asyncrl.client.rows import CallTarget
from asyncrl.client.stacker import Stacker
from asyncrl.client.store import StoreHandle
from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.codec import Frames, decode, encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.messages import LONGEST_NAME, Op
from asyncrl.transport.addresses import parse_address
from asyncrl.transport.secret import Secret, keys_for


class InProcess(Protocol):
    """A `Server` in this process."""

    @property
    def local_address(self) -> str: ...


Target: TypeAlias = str | InProcess | Sequence[str | InProcess]

_OTHERS_SECONDS = 1.0  # the wait at the start for servers after the first


def connect(target: Target, *, secret: Secret = None, timeout: float = 30.0) -> "Client":
    """Connect to an address, a `Server` or a list of them, as an async context manager.

    `secret` is the server's, or the `Path` of its file; by default it comes from the environment.
    `timeout` is how long a server may be unreachable before calls raise `Disconnected`. It does
    not limit a slow call to a live server. Of a list, the first server holds the weights, pins,
    store, queues, replays and jobs, and model calls are spread over all that bind the key.
    """
    return Client(target, timeout, secret)


class Client:
    """Made by `connect`. It belongs to the loop that entered it."""

    def __init__(self, target: Target, timeout: float = 30.0, secret: Secret = None) -> None:
        targets = list(target) if isinstance(target, list | tuple) else [target]
        if not targets:
            raise ConfigError("there is no address to connect to")
        if not timeout > 0:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}")
        addresses = [parse_address(getattr(one, "local_address", one)) for one in targets]  # type: ignore[arg-type]
        keys = None if all(address.in_process for address in addresses) else keys_for(secret)
        self._router = Router(addresses, keys, timeout)
        self._first = self._router.first
        self._models: dict[str, ModelHandle] = {}
        self._announcements: dict[Connection, Announcements] = {}
        self._opened = False
        self.store = StoreHandle(self._first)

    @property
    def address(self) -> str:
        """The first server's address."""
        return str(self._first.address)

    def model(self, key: str) -> ModelHandle:
        if key not in self._models:
            stacker = Stacker(_name(key), self._router)
            self._models[key] = ModelHandle(stacker, self._listen_to, CallTarget(key))
        return self._models[key]

    def queue(self, name: str) -> QueueHandle:
        return QueueHandle(self._first, _name(name))

    def replay(self, name: str) -> ReplayHandle:
        return ReplayHandle(self._first, _name(name))

    def jobs(self, name: str) -> JobsHandle:
        return JobsHandle(self._first, self._listen_to(self._first), _name(name))

    def call(self, name: str, /, *args: Nest, **kwargs: Nest) -> Call[Nest]:
        """Run one row on a bound key, or call an exposed function once."""
        if self._router.entries.get(name):
            return self.model(name)(*args, **kwargs)
        try:
            return self._call(_name(name), encode((args, kwargs)))
        except RequestError as error:
            return refuse(error)

    def checkpoint(
        self, store: Mapping[str, Nest] | None = None, name: str | None = None
    ) -> Call[Path]:
        """Update the store and take a checkpoint, as one step. Returns its path on the server.

        The newest checkpoint of each `name` is never pruned.
        """
        try:
            return self._checkpoint(encode((dict(store or {}), name)))
        except RequestError as error:
            return refuse(error)

    def stats(self) -> Call[dict[str, Any]]:
        """The first server's figures."""
        return request(self._first, Op.STATS)

    async def __aenter__(self) -> Self:
        if self._opened:
            raise ConfigError("a client can be entered only once; call connect again")
        self._opened = True
        self._router.open()
        try:
            await request(self._first, Op.DESCRIBE)
            await self.stats()  # It uses the other channel.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_OTHERS_SECONDS):
                    others = [request(c, Op.DESCRIBE) for c in self._router.connections[1:]]
                    await asyncio.gather(*others, return_exceptions=True)
        except BaseException:
            await self._router.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._router.close()

    def _listen_to(self, connection: Connection) -> Announcements:
        if connection not in self._announcements:
            self._announcements[connection] = Announcements(connection)
            self._router.on_change.append(self._announcements[connection].refresh)
        return self._announcements[connection]

    async def _call(self, name: str, body: Frames) -> Nest:
        if await self._router.locate(name):
            args, kwargs = decode(body)
            return await self.model(name)(*args, **kwargs)
        return (await exchange(self._router.home(name), Op.CALL, name, body))[0]

    async def _checkpoint(self, body: Frames) -> Path:
        return Path((await exchange(self._first, Op.CHECKPOINT, "", body))[0])


def router_of(client: Client) -> Router:
    """For the layers above the client, which need more of it than programs do."""
    return client._router


def with_models(client: Client, models: Mapping[str, ModelHandle]) -> Client:
    """A view of the client that gives these handles for their keys."""
    view = copy.copy(client)
    view._models = client._models | dict(models)
    return view


def _name(name: str) -> str:
    if (
        not isinstance(name, str)
        or len(name) > LONGEST_NAME
        or name.encode(errors="ignore").decode() != name
    ):
        raise RequestError(
            f"a name is a string of at most {LONGEST_NAME} characters, not {name!r:.80}"
        )
    return name
