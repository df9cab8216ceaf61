"""`connect` and `Client`: the entry to all of a client's handles."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from asyncrl.client.jobs import JobsHandle
from asyncrl.client.model import ModelHandle
from asyncrl.client.queue import QueueHandle
from asyncrl.client.replay import ReplayHandle
from asyncrl.client.requests import Reply, exchange, refuse, request
from asyncrl.client.router import Endpoint, Router, Target
from asyncrl.client.rows import CallTarget
from asyncrl.client.stacker import Stacker
from asyncrl.client.store import StoreHandle
from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.codec import Frames, decode, encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.bodies import FunctionCall, ServerCheckpoint
from asyncrl.protocol.messages import LONGEST_NAME, Op
from asyncrl.transport.secret import Secret

_OTHERS_SECONDS = 1.0  # the wait at the start for servers after the first


def connect(
    target: Target, *, secret: Secret = None, timeout: float = 30.0, prefer: Endpoint | None = None
) -> "Client":
    """Connect to an address, a `Server` or a list of them, as an async context manager.

    `secret` is the server's, or the `Path` of its file; by default it comes from the environment.
    `timeout` is how long a server may be unreachable before calls raise `Disconnected`. It does
    not limit a slow call to a live server. Of a list, the first server holds the weights, pins,
    store, queues, replays and jobs, and model calls are spread over all that bind the key.
    `prefer` is one of the list that gets every model call that it can take, whatever its load.
    """
    return Client(target, timeout, secret, prefer)


class Client:
    """Made by `connect`. It belongs to the loop that entered it."""

    def __init__(
        self,
        target: Target,
        timeout: float = 30.0,
        secret: Secret = None,
        prefer: Endpoint | None = None,
    ) -> None:
        self._router = Router(target, timeout, secret, prefer)
        self._first = self._router.first
        self._models: dict[str, ModelHandle] = {}
        self._opened = False
        self.store = StoreHandle(self._first)

    @property
    def address(self) -> str:
        """The first server's address."""
        return str(self._first.address)

    @property
    def id(self) -> str:
        """The name by which the first server knows this client; see `Server.session`."""
        return self._first.name

    @property
    def identity(self) -> str:
        """The first server's `identity`. A run keeps the same one across restarts."""
        return self._first.terms.identity

    def stay_with(self, identity: str) -> None:
        """From now on, fail all requests if the first server has any other identity."""
        for session in self._first.calls, self._first.bulk:
            session.only_identity = identity
        self._first.calls.check_identity()

    def serves(self, name: str) -> bool:
        """Whether a server has this key or function, by the catalogs that the servers last sent."""
        return name in self._router.entries

    def model(self, key: str) -> ModelHandle:
        if key not in self._models:
            self._models[key] = ModelHandle(
                Stacker(_checked_name(key), self._router), CallTarget(key)
            )
        return self._models[key]

    @contextlib.asynccontextmanager
    async def pinned(self, keys: Iterable[str] | Mapping[str, int]) -> AsyncIterator[Self]:
        """A view of this client whose `model` gives pinned handles for these keys.

        They stay on their newest versions, or on those that a mapping gives.
        """
        if not isinstance(keys, Iterable):
            raise RequestError(f"pinned takes keys, or versions by key, not {keys!r:.80}")
        names = [keys] if isinstance(keys, str) else keys
        versions = keys if isinstance(keys, Mapping) else dict.fromkeys(names)
        view = copy.copy(self)
        view._models = dict(self._models)
        async with contextlib.AsyncExitStack() as pins:
            for key, version in versions.items():
                view._models[key] = await pins.enter_async_context(self.model(key).pinned(version))
            yield view

    def queue(self, name: str) -> QueueHandle:
        return QueueHandle(self._first, _checked_name(name))

    def replay(self, name: str) -> ReplayHandle:
        return ReplayHandle(self._first, _checked_name(name))

    def jobs(self, name: str) -> JobsHandle:
        return JobsHandle(self._first, self._router.announcements(self._first), _checked_name(name))

    def call(self, name: str, /, *args: Nest, **kwargs: Nest) -> Reply[Nest]:
        """Run one row on a bound key, or call an exposed function once."""
        if self._router.entries.get(name):
            return self.model(name)(*args, **kwargs)
        try:
            return self._call(_checked_name(name), encode(FunctionCall(args, kwargs).as_nest()))
        except RequestError as error:
            return refuse(error)

    def checkpoint(
        self, store: Mapping[str, Nest] | None = None, name: str | None = None
    ) -> Reply[Path]:
        """Update the store and take a checkpoint, as one step. Returns its path on the server.

        The newest checkpoint of each `name` is never pruned.
        """
        try:
            return self._checkpoint(encode(ServerCheckpoint(dict(store or {}), name).as_nest()))
        except RequestError as error:
            return refuse(error)

    def commit(self, store: Mapping[str, Nest] | None = None) -> Reply[None]:
        """Update the store and mark this client's publishes for checkpoints, as one step.

        After a client's first commit, its publishes are still served at once. But checkpoints hold
        the versions of its last commit, until it commits again or takes a checkpoint itself.
        """
        return request(self._first, Op.COMMIT, "", dict(store or {}))

    def stats(self) -> Reply[dict[str, Any]]:
        """The first server's stats."""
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

    async def _call(self, name: str, body: Frames) -> Nest:
        if await self._router.locate(name):
            call = FunctionCall(*decode(body))
            return await self.model(name)(*call.args, **call.kwargs)
        result, _ = await exchange(self._router.home(name), Op.CALL, name, body)
        return result

    async def _checkpoint(self, body: Frames) -> Path:
        path, _ = await exchange(self._first, Op.CHECKPOINT, "", body)
        return Path(path)


def _checked_name(name: str) -> str:
    if (
        not isinstance(name, str)
        or len(name) > LONGEST_NAME
        or name.encode(errors="ignore").decode() != name
    ):
        raise RequestError(
            f"a name is a string of at most {LONGEST_NAME} characters, not {name!r:.80}"
        )
    return name
