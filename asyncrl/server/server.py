"""`Server` and `serve_blocking`: binding models and services, and starting and stopping them."""

import asyncio
import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, Self, TypeVar

import msgspec

from asyncrl.checkpoints.folder import KEPT
from asyncrl.checkpoints.format import Checkpoint
from asyncrl.client.blocking import Blocking, Bridge
from asyncrl.client.router import Router, Target
from asyncrl.concurrency.blocking import LoopThread
from asyncrl.errors import CheckpointError, ConfigError
from asyncrl.log import log
from asyncrl.models.history import History
from asyncrl.models.model import FunctionModel, Model
from asyncrl.nests.nest import Nest
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import EVERY_METHOD
from asyncrl.replay.buffer import Replay
from asyncrl.server.archive import Archive
from asyncrl.server.frontend import Frontend
from asyncrl.server.inference.backlog import Batching
from asyncrl.server.inference.batch import Collate, Hooks, Split
from asyncrl.server.inference.key import Key
from asyncrl.server.inference.replica import ReplicaKey
from asyncrl.server.queues import Queue
from asyncrl.server.replays import ServedReplay
from asyncrl.server.services import Function, Services
from asyncrl.server.session_handle import SessionHandle
from asyncrl.transport.addresses import Address, parse_address
from asyncrl.transport.secret import VARIABLE, Secret, keys_for

F = TypeVar("F", bound=Callable[..., Any])

_PRIMARY_SECONDS = 30.0  # for which a replica's request waits while its primary is unreachable


class Server:
    """Serves models, functions, queues, replays, jobs and a store, as an async context manager.

    Without an `address`, only clients in this process can reach it. An address beyond loopback
    needs a `secret`, which by default comes from the environment. Without one, only this
    process's user may connect. `insecure` lifts both rules. `broadcast` fixes the address of the
    second socket, for firewalls. A client that is silent for `session_timeout` seconds loses its
    pins and reserved items.

    The weights may come from one of three places. With `directory`, the server starts from the last
    checkpoint there, and writes new ones there. With `follow`, it is a replica whose models take
    their weights from that server. With `trained`, it serves that checkpoint's weights, and refuses
    publishes.

    `identity` is a name that stays the same across restarts; see `Client.stay_with`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        secret: Secret = None,
        insecure: bool = False,
        directory: str | os.PathLike[str] | None = None,
        follow: Target | None = None,
        broadcast: str | None = None,
        session_timeout: float = 30.0,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        trained: Checkpoint | None = None,
        identity: str = "",
        keep_checkpoints: int = KEPT,
    ) -> None:
        if not isinstance(keep_checkpoints, int) or keep_checkpoints < 1:
            raise ConfigError(f"keep_checkpoints must be 1 or more, not {keep_checkpoints!r}")
        if not isinstance(identity, str):
            raise ConfigError(f"identity is a string, not {identity!r:.80}")
        if not session_timeout > 0:
            raise ConfigError(f"session_timeout must be positive, not {session_timeout!r}")
        if follow is not None and directory is not None:
            raise ConfigError("a replica takes no checkpoints; give directory= to its primary")
        if trained is not None and (follow is not None or directory is not None):
            raise ConfigError("trained= gives the weights; leave out follow= and directory=")
        if not isinstance(trained, Checkpoint | None):
            raise ConfigError(f"trained= takes the result of load_checkpoint, not {trained!r:.80}")
        self._keys = None if address is None else keys_for(secret)
        self._insecure = insecure
        self._public = _listenable(address, insecure or self._keys is not None)
        self._broadcast = _listenable(broadcast, insecure or self._keys is not None)
        self._private = Address("inproc", f"asyncrl-{uuid.uuid4().hex[:12]}")
        self._limits = limits
        self._primary = None if follow is None else Router(follow, _PRIMARY_SECONDS, secret)
        self._archive = Archive(
            None if directory is None else Path(directory).expanduser().absolute(), keep_checkpoints
        )
        following = str(self._primary.first.address) if self._primary else None
        self._services = Services(self._archive, limits, following)
        self._frontend = Frontend(self._services, limits, session_timeout)
        self._services.address = str(self._public or self._private)
        self._frontend.identity = identity
        self._read_only = trained is not None
        if trained is not None:
            # Copies of the dicts, since restoring empties them.
            weights = dict(trained.weights)
            versions = dict(trained.versions)
            self._archive.start_from(
                Checkpoint(weights, versions, trained.store, path=trained.path)
            )
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._exits = contextlib.AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()
        self._fault: BaseException | None = None

    def __repr__(self) -> str:
        return f"<Server at {self.address}>"

    @property
    def address(self) -> str:
        """The bound address, with the real port once the server has started."""
        return self._services.address

    @property
    def local_address(self) -> str:
        """The address for clients in this process, which `connect(server)` uses."""
        return str(self._private)

    def bind(
        self,
        key: str,
        model: Model | Callable[..., Any],
        *,
        max_batch: int = 256,
        min_batch: int = 1,
        max_wait: float | None = None,
        collate: Collate | Mapping[str, Collate] | None = None,
        split: Split | Mapping[str, Split] | None = None,
        inline: bool = False,
        history: History | None = None,
    ) -> None:
        """Serve a `Model`, or a plain or async function, of nests with a leading row axis.

        A batch starts as soon as the model is free, unless `min_batch` holds it back until that
        many rows wait or `max_wait` seconds pass. `collate(calls)` turns a list of argument
        tuples into one batched tuple, and `split(output, calls)` gives each call its result.

        With `inline`, batches run on the server's loop, which saves two changes of thread for each.
        It is for quick passes on a CPU: while one runs, or hangs, the server does nothing else.

        With a `history`, the key keeps the pasts of its callers, who name one with `past=`.
        """
        self._check_new(key, self._services.catalog())
        if not isinstance(history, History | None):
            raise ConfigError(f"history= takes an asyncrl.History, not a {type(history).__name__}")
        served = _as_model(key, model)
        settings = (
            key,
            served,
            Batching(max_batch, min_batch, max_wait, inline),
            Hooks(_by_method(collate), _by_method(split)),
            history,
            self._limits,
            functools.partial(self._frontend.announce, "model", key),
        )
        if self._primary and not isinstance(served, FunctionModel):
            bound: Key = ReplicaKey(self._primary, self._frontend.send_catalog, *settings)
        else:
            bound = Key(*settings)
        bound.read_only_clients = self._services.read_only_clients
        if self._read_only:
            bound.read_only = "this server only answers calls"
        if self._loop:
            self._start(bound)
        self._services.keys[key] = bound
        self._frontend.send_catalog()

    def expose(self, name: str, function: Callable[..., Any]) -> None:
        """Serve a function that runs once for each call. A plain one runs off the loop."""
        self._check_new(name, self._services.catalog())
        if not callable(function):
            raise ConfigError(f"cannot expose {name!r}: a {type(function).__name__} is no function")
        self._services.functions[name] = Function(name, function)
        self._frontend.send_catalog()

    def add_queue(self, name: str, capacity: int = 64) -> None:
        """Serve a first-in, first-out queue of at most `capacity` items."""
        self._check_new(name, self._services.queues)
        self._services.queues[name] = Queue(name, capacity)

    def add_replay(self, name: str, replay: Replay) -> None:
        """Serve a replay, which the server owns from now on, and saves in its checkpoints."""
        self._check_new(name, self._services.replays)
        if not isinstance(replay, Replay):
            raise ConfigError(f"add_replay takes an asyncrl.Replay, not a {type(replay).__name__}")
        served = ServedReplay(replay, self._limits.message_bytes)
        if self._loop:
            self._archive.restore_replay(name, served)
        self._services.replays[name] = served

    def configure(
        self,
        key: str,
        *,
        max_batch: int | EllipsisType = ...,
        min_batch: int | EllipsisType = ...,
        max_wait: float | EllipsisType | None = ...,
    ) -> None:
        """Change a key's batching while it serves. Safe from any thread."""
        if key not in self._services.keys:
            served = ", ".join(self._services.keys) or "none"
            raise ConfigError(f"no model {key!r} to configure; the server binds: {served}")
        bound = self._services.keys[key]
        given = {"max_batch": max_batch, "min_batch": min_batch, "max_wait": max_wait}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not ...}
        bound.configure(**changes)
        if self._loop:
            self._loop.call_soon_threadsafe(bound.batcher.start_batches)
            self._loop.call_soon_threadsafe(self._frontend.send_catalog)

    async def checkpoint(self, name: str | None = None) -> Path:
        """What `client.checkpoint()` does, without a request."""
        if not self._loop or self._closing:
            raise ConfigError("cannot take a checkpoint: the server is not running")
        return Path(await self._services.take_checkpoint(name))

    def before_checkpoint(self, hook: Callable[[dict[str, Nest]], object]) -> None:
        """Call `hook(store)` at the moment of each checkpoint, with a dict of the store's keys.

        It may add, replace and remove keys. That changes the checkpoint, and not the store.
        """
        self._archive.hooks.append(hook)

    def versions(self) -> dict[str, int]:
        """The newest version of each key that has weights."""
        keys = self._services.keys.values()
        return {key.name: key.live.newest.number for key in keys if key.has_weights}

    def stats(self) -> dict[str, Any]:
        """What `client.stats()` gives, without a request."""
        return msgspec.to_builtins(self._services.read_stats())

    def session(self, client_id: str) -> SessionHandle:
        """A handle to the client whose `id` this is."""
        if not isinstance(client_id, str):
            raise ConfigError(f"session takes a client's id, not a {type(client_id).__name__}")
        return SessionHandle(self._frontend, client_id)

    async def serve_forever(self) -> None:
        """Wait until the server stops. A fault that stopped it is raised on leaving the context."""
        await self._closed.wait()

    async def __aenter__(self) -> Self:
        if self._loop or self._closing:
            raise ConfigError("a Server can be entered only once; make a new one")
        frontend = self._frontend
        try:
            self._exits.push_async_callback(self._archive.close)
            await self._archive.open()
            self._services.store.set_all(self._archive.unclaimed.store, limited=False)
            self._archive.unclaimed.store = {}
            if self._primary:
                self._primary.open()
                self._exits.push_async_callback(self._primary.close)
            self._loop = asyncio.get_running_loop()
            self._exits.push_async_callback(self._stop_threads)
            for key in self._services.keys.values():
                self._start(key)
            for name, replay in self._services.replays.items():
                self._archive.restore_replay(name, replay)
            frontend.start()
            self._exits.push_async_callback(self._stop_listening)
            frontend.listen(self._private)
            if self._public:
                bound = frontend.listen(self._public, self._broadcast, self._keys, self._insecure)
                self._services.address = str(bound)
        except BaseException:
            await asyncio.shield(self._close())
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._close())
        if self._fault:
            raise self._fault

    def _start(self, key: Key) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                log.error("the server is stopping", key=key.name, cause=str(error))
                self._fault = self._fault or error
                self._close()

        saved = self._archive.unclaimed.weights
        if self._read_only and key.has_weights and key.name not in saved:
            raise CheckpointError(
                f"the checkpoint has no weights for the key {key.name!r}; "
                f"those that are left are for: {', '.join(saved) or 'none'}"
            )
        self._archive.restore_key(key)
        key.batcher.open()
        task = asyncio.create_task(key.serve(), name=f"asyncrl-{key.name}")
        task.add_done_callback(on_end)
        self._tasks.append(task)

    def _close(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = asyncio.create_task(self._exits.aclose())
            self._closing.add_done_callback(lambda _: self._closed.set())
        return self._closing

    async def _stop_listening(self) -> None:
        await self._frontend.close(f"it stopped: {self._fault}" if self._fault else None)
        await self._archive.idle()

    async def _stop_threads(self) -> None:
        for task in self._tasks:
            task.cancel()
        threads = [function.threads.close() for function in self._services.functions.values()]
        await asyncio.gather(*self._tasks, *threads, return_exceptions=True)

    def _check_new(self, name: str, taken: Mapping[str, object]) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a name must be a string that is not empty, not {name!r}")
        if name in taken:
            raise ConfigError(f"the name {name!r} is taken already")
        if self._closing:
            raise ConfigError(f"cannot add {name!r}: the server has stopped")


@contextlib.contextmanager
def serve_blocking(address: str | None = None, **options: Any) -> Iterator[Blocking]:
    """A `Server` with these arguments, as a plain context manager. It runs in its own thread.

    It has the same methods, which block, and are safe from any thread.
    """
    server = Server(address, **options)
    with LoopThread("server") as thread:
        thread.run(server.__aenter__)
        try:
            yield Blocking(server, Bridge(thread, handles=(SessionHandle,)))
        finally:
            thread.run(server.__aexit__)


def _listenable(text: str | None, insecure: bool) -> Address | None:
    address = None if text is None else parse_address(text)
    if address and not address.local and not insecure:
        raise ConfigError(
            f"anyone who can reach {address} could use the server; set {VARIABLE} to the output "
            "of `asyncrl secret`, or pass insecure=True (--insecure) on a network that you trust"
        )
    return address


def _as_model(key: str, model: Model | Callable[..., Any]) -> Model:
    if isinstance(model, Model):
        return model
    if hasattr(model, "state_dict") or not callable(model):
        raise ConfigError(
            f"cannot bind {key!r}: a {type(model).__name__} is neither a Model nor a function; "
            "wrap a torch module in asyncrl.TorchModel"
        )
    return FunctionModel(model)


def _by_method(hook: F | Mapping[str, F] | None) -> dict[str, F]:
    if hook is None:
        return {}
    return dict(hook) if isinstance(hook, Mapping) else {EVERY_METHOD: hook}
