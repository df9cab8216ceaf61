"""A handle to one key."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any

import numpy as np

from asyncrl.client.announcements import Announcements
from asyncrl.client.connection import Connection
from asyncrl.client.requests import Call, exchange, refuse
from asyncrl.client.stacker import LISTED, Route, Stacker
from asyncrl.errors import Error, RequestError, SessionLost
from asyncrl.models.model import Weights
from asyncrl.nests.codec import Frames, encode, pack
from asyncrl.nests.nest import RAW_KINDS, Nest, map_leaves, snapshot
from asyncrl.nests.rows import as_batch, capture, count_rows, stack
from asyncrl.protocol.messages import Form, Op


@dataclasses.dataclass
class _Pin:
    connection: Connection
    generation: int
    released: bool = False


class ModelHandle:
    """Calls one key. `method`, `options`, `stamped` and `pinned` give handles that combine."""

    def __init__(
        self,
        stacker: Stacker,
        announcements: Callable[[Connection], Announcements],
        route: Route = Route(),  # noqa: B008 (a tuple)
        constants: Mapping[str, Nest] | None = None,
        pin: _Pin | None = None,
    ) -> None:
        self._stacker = stacker
        self._announcements = announcements
        self._route = route
        self._constants = constants or {}
        self._pin = pin

    def __repr__(self) -> str:
        return f"<ModelHandle {self.key!r} method={self._route.method!r} version={self.version}>"

    @property
    def key(self) -> str:
        return self._stacker.key

    @property
    def version(self) -> int | None:
        """The pinned version, or None if the handle follows the newest."""
        return self._route.version

    def __call__(self, /, *args: Nest, **kwargs: Nest) -> Call[Nest]:
        """Run one row, without a batch axis. Every argument is stacked with the other rows'."""
        stacker, route = self._stacker, self._route
        try:
            if self._pin:
                self._check_pin()
            if not (stacker.stacks_all or stacker.stacks(route.method)):
                return self._call_listed(snapshot((args, kwargs), stacker.depth))
            if len(args) == 1 and not kwargs and type(array := args[0]) is np.ndarray:
                dtype = array.dtype
                if dtype.kind in RAW_KINDS:  # The common call: `capture`, without its recursion.
                    return stacker.submit(route, (array.shape, dtype), (array.tobytes(),))
            cells: list[Any] = []
            layout = capture((args, kwargs), cells, stacker.depth)
        except Error as error:
            return refuse(error)
        return stacker.submit(route, layout, cells)

    def many(self, /, *args: Nest, **kwargs: Nest) -> Call[Nest]:
        """Run any number of rows, given along a leading axis, on one version."""
        try:
            batch = as_batch(snapshot((args, kwargs), self._stacker.depth))
            return self._many(batch, count_rows(batch))
        except RequestError as error:
            return refuse(RequestError(f"cannot run many rows on {self.key!r}: {error}"))

    def method(self, name: str) -> "ModelHandle":
        """A handle to another method of the model."""
        return self._with(self._route._replace(method=str(name)))

    def options(self, /, **constants: Nest) -> "ModelHandle":
        """A handle whose calls add these keyword arguments, as they are and not stacked."""
        merged = dict(sorted({**self._constants, **snapshot(constants)}.items()))
        route = self._route._replace(options=pack(merged) if merged else b"")
        return ModelHandle(self._stacker, self._announcements, route, merged, self._pin)

    @property
    def stamped(self) -> "ModelHandle":
        """A handle whose calls return `(output, version)`."""
        return self._with(self._route._replace(stamped=True))

    @contextlib.asynccontextmanager
    async def pinned(self, version: int | None = None) -> AsyncIterator["ModelHandle"]:
        """A handle that stays on one version, the newest by default, whatever is published."""
        home = await self._home()
        wanted = self.version if version is None else int(version)
        number, pending = await exchange(home, Op.PIN, self.key, encode(wanted))
        self._stacker.router.saw(self.key, number)
        pin = _Pin(home, home.generation)
        try:
            yield self._with(self._route._replace(version=number), pin)
        finally:
            pin.released = True
            home.cancel(pending)

    def publish(self, state_dict: Mapping[str, Any]) -> Call[int]:
        """Load new weights, all or nothing, and return their version."""
        try:
            return self._publish(encode(state_dict))
        except RequestError as error:
            return refuse(error)

    async def weights(self) -> tuple[Weights, int]:
        """The weights of the handle's version, and its number."""
        self._check_pin()
        home, body = await self._home(), encode(self.version)
        (weights, version), _ = await exchange(
            home, Op.WEIGHTS, self.key, body, tied=bool(self._pin)
        )
        self._stacker.router.saw(self.key, version)
        return weights, version

    async def versions(self) -> AsyncGenerator[int, None]:
        """The current version, then each change. A slow reader skips to the newest."""
        home, router = await self._home(), self._stacker.router
        with self._announcements(home).watch("model", self.key) as watch:
            epoch, last = None, -1
            while True:
                (number, *_), _ = await exchange(home, Op.VERSIONS, self.key, encode(None))
                if home.epoch != epoch or number > last:
                    epoch, last = home.epoch, number
                    router.saw(self.key, number)
                    yield number
                # An announcement only prompts the question: newer ones may lie unread behind it.
                while (heard := await watch.next()) is not None and heard <= last:
                    pass

    def _with(self, route: Route, pin: _Pin | None = None) -> "ModelHandle":
        return ModelHandle(
            self._stacker, self._announcements, route, self._constants, pin or self._pin
        )

    def _check_pin(self) -> None:
        if self._pin and self._pin.released:
            raise RequestError(f"the pin on version {self.version} of {self.key!r} was released")
        if self._pin and self._pin.generation != self._pin.connection.generation:
            raise SessionLost(f"the pin on version {self.version} of {self.key!r} was lost")

    async def _home(self) -> Connection:
        await self._stacker.locate()
        return self._stacker.router.home(self.key)

    async def _call_listed(self, call: Nest) -> Nest:
        if self._stacker.entry is None:
            await self._stacker.locate()
            if self._stacker.stacks(self._route.method):
                return await self(*call[0], **call[1])
        return await self._stacker.submit(self._route, LISTED, call)

    async def _many(self, batch: Nest, count: int) -> Nest:
        self._check_pin()
        await self._stacker.locate()
        parts = await self._stacker.submit_whole(self._route, batch, count)
        if parts[0].form == Form.LISTED:
            output = stack([row for part in parts for row in part.rows])
        else:
            output = _joined([part.rows for part in parts])
        return (output, parts[0].version) if self._route.stamped else output

    async def _publish(self, body: Frames) -> int:
        version, _ = await exchange(await self._home(), Op.PUBLISH, self.key, body)
        self._stacker.router.saw(self.key, version)
        return version


def _joined(outputs: list[Nest]) -> Nest:
    if len(outputs) == 1:
        return outputs[0]
    return map_leaves(lambda *arrays: np.concatenate(arrays), *outputs)
