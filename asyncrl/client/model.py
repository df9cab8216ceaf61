"""A handle to one key."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from asyncrl.client.connection import Connection
from asyncrl.client.requests import Reply, exchange, refuse, request
from asyncrl.client.rows import CallTarget, Row, RowWriter, whole_output
from asyncrl.client.stacker import Stacker
from asyncrl.errors import Error, RequestError, SessionLost
from asyncrl.models.model import Weights
from asyncrl.nests.codec import Frames, encode, pack
from asyncrl.nests.nest import Nest, plain, snapshot
from asyncrl.protocol.bodies import VersionedWeights, read
from asyncrl.protocol.messages import Op
from asyncrl.protocol.pending import PendingRows
from asyncrl.protocol.routes import Route


@dataclasses.dataclass
class _Pin:
    connection: Connection
    generation: int
    """The generation of the session that holds the pin. The pin ends with that session."""
    released: bool = False


class ModelHandle:
    """Calls one key. `method`, `options`, `stamped` and `pinned` give handles that combine."""

    def __init__(
        self,
        stacker: Stacker,
        target: CallTarget,
        constants: Mapping[str, Nest] | None = None,
        pin: _Pin | None = None,
    ) -> None:
        self._stacker = stacker
        self._target = target
        self._constants = constants or {}
        self._pin = pin
        self._writer = RowWriter(target, stacker.router.sharing)

    def __repr__(self) -> str:
        return f"<ModelHandle {self.key!r} method={self._target.method!r} version={self.version}>"

    @property
    def key(self) -> str:
        return self._stacker.key

    @property
    def version(self) -> int | None:
        """The pinned version, or None if the handle follows the newest."""
        return self._target.pin

    def __call__(self, /, *args: Nest, **kwargs: Nest) -> Reply[Nest]:
        """Run one row, without a batch axis. Every argument is stacked with the other rows'."""
        stacker = self._stacker
        try:
            if stacker.stacks_all and not self._pin:
                route, row = self._writer.stacked(args, kwargs, stacker.depth)
            elif stacker.entry:
                route, row = self._write_row(self._writer, args, kwargs)
            else:
                return self._call_once_located(*snapshot((args, kwargs)))
        except Error as error:
            return refuse(error)
        return stacker.submit(self._target, route, row)

    def many(self, /, *args: Nest, **kwargs: Nest) -> Reply[Nest]:
        """Run any number of rows, given along a leading axis, on one version."""
        try:
            return self._many(self._writer.whole(args, kwargs, self._stacker.depth))
        except RequestError as error:
            return refuse(error)

    def method(self, name: str) -> "ModelHandle":
        """A handle to another method of the model."""
        return self._with(self._target._replace(method=plain(str(name))))

    def options(self, /, **constants: Nest) -> "ModelHandle":
        """A handle whose calls add these keyword arguments. They reach the model unstacked."""
        merged = dict(sorted({**self._constants, **snapshot(constants)}.items()))
        target = self._target._replace(options=pack(merged) if merged else b"")
        return ModelHandle(self._stacker, target, merged, self._pin)

    @functools.cached_property
    def stamped(self) -> "ModelHandle":
        """A handle whose calls return `(output, version)`."""
        return self._with(self._target._replace(stamped=True))

    @contextlib.asynccontextmanager
    async def pinned(self, version: int | None = None) -> AsyncIterator["ModelHandle"]:
        """A handle that stays on one version, the newest by default, whatever is published."""
        home = await self._home()
        wanted = self.version if version is None else _version_number(version)
        number, pending = await exchange(home, Op.PIN, self.key, encode(wanted))
        self._stacker.router.saw(self.key, number)
        pin = _Pin(home, home.terms.generation)
        try:
            yield self._with(self._target._replace(pin=number), pin)
        finally:
            pin.released = True
            home.cancel(pending)

    def publish(self, state_dict: Mapping[str, Any]) -> Reply[int]:
        """Load new weights, all or nothing, and return their version."""
        try:
            return self._publish(encode(state_dict))
        except RequestError as error:
            return refuse(error)

    async def weights(self) -> tuple[Weights, int]:
        """The weights of the handle's version, and its number."""
        home = await self._home()
        body = encode(self.version)
        if self._pin and not home.bulk.responsive:
            # The pin may be newer than this channel's session, and must not end with it.
            await request(home, Op.STATS)
        self._check_pin()
        reply, _ = await exchange(home, Op.WEIGHTS, self.key, body, tied=bool(self._pin))
        found = read(VersionedWeights, reply, f"the reply to {Op.WEIGHTS}")
        self._stacker.router.saw(self.key, found.version)
        return found.weights, found.version

    async def versions(self) -> AsyncGenerator[int, None]:
        """The current version, then each change. A slow reader skips to the newest."""
        home = await self._home()
        router = self._stacker.router
        with router.announcements(home).watch("model", self.key) as watch:
            origin = None
            last = -1
            while True:
                number, *_older = await request(home, Op.VERSIONS, self.key)
                if home.terms.origin_of(self.key) != origin or number > last:
                    origin = home.terms.origin_of(self.key)
                    last = number
                    router.saw(self.key, number)
                    yield number
                # An announcement only prompts the question: newer ones may lie unread behind it.
                while (heard := await watch.next()) is not None and heard <= last:
                    pass

    def _with(self, target: CallTarget, pin: _Pin | None = None) -> "ModelHandle":
        return ModelHandle(self._stacker, target, self._constants, pin or self._pin)

    def _write_row(self, writer: RowWriter, args: Nest, kwargs: Nest) -> tuple[Route, Row]:
        stacker = self._stacker
        if self._pin:
            self._check_pin()
        if stacker.stacks_all or stacker.stacks(self._target.method):
            return writer.stacked(args, kwargs, stacker.depth)
        return writer.ragged(args, kwargs, stacker.depth)

    def _check_pin(self) -> None:
        if self._pin and self._pin.released:
            raise RequestError(f"the pin on version {self.version} of {self.key!r} was released")
        if self._pin and self._pin.generation != self._pin.connection.terms.generation:
            raise SessionLost(f"the pin on version {self.version} of {self.key!r} was lost")

    async def _home(self) -> Connection:
        await self._stacker.locate()
        return self._stacker.router.home(self.key)

    async def _call_once_located(self, args: Nest, kwargs: Nest) -> Nest:
        await self._stacker.locate()
        return await self(*args, **kwargs)

    async def _many(self, message: PendingRows) -> Nest:
        self._check_pin()
        if self._stacker.entry is None:
            await self._stacker.locate()
        parts = await self._stacker.submit_whole(message)
        output = whole_output(parts)
        return (output, parts[0].version) if self._target.stamped else output

    async def _publish(self, body: Frames) -> int:
        version, _ = await exchange(await self._home(), Op.PUBLISH, self.key, body)
        self._stacker.router.saw(self.key, version)
        return version


def _version_number(version: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if int(version) == float(version):
            return int(version)
    raise RequestError(f"a version is a whole number, not {version!r:.80}")
