"""Routes: what the rows of a call have in common, sent only once on each connection.

The first frame that uses a route carries its definition, and puts it in a numbered slot of the
receiver's table. Later frames give only the number. The layouts of answers are sent the same way.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack

from asyncrl.errors import RequestError
from asyncrl.nests.codec import unpack
from asyncrl.nests.layouts import Container, Layout
from asyncrl.nests.plans import Plan, read_plan
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import LONGEST_NAME, Op

T = TypeVar("T")

SLOTS = 256
_LONGEST_KEPT = 4096  # bytes of a definition. A longer one uses slot 0, and is sent each time.


class Route:
    """A key, a method, packed `options` and a plan for rows. Each row is `(args, kwargs)`."""

    __slots__ = ("definition", "key", "keywords", "lane", "method", "options", "plan")

    def __init__(self, key: str, method: str, options: bytes, plan: Plan) -> None:
        self.key = key
        self.method = method
        self.options = options
        self.plan = plan
        self.lane = Op.INFER.value, key
        self.definition: bytes = msgpack.packb([key, method, options, plan.description])
        self.keywords = _keywords_of(plan.layout)
        """The layout of the keyword arguments, which are stacked even if the rest are collated."""


def _keywords_of(layout: Layout) -> Layout:
    match layout:
        case Container(children=(_, keywords)):
            return keywords
    return None


route_for = functools.lru_cache(maxsize=1024)(Route)


def read_route(definition: Any, limits: Limits) -> Route:
    try:
        match unpack(definition, limits.objects):
            case [str(key), str(method), bytes(options), bytes(description)]:
                if len(options) > limits.objects:  # Each batch decodes them.
                    unpack(options, limits.objects)
                if len(key) <= LONGEST_NAME:
                    plan = read_plan(description, limits.nest_depth + 2, limits.objects)
                    return Route(key, method, options, plan)
    except (ValueError, TypeError, LookupError):
        pass
    raise RequestError("the definition of the route is malformed")


class Slots(dict[bytes, tuple[int, bytes]]):
    """The sender's copy of the receiver's table. When the table is full, it is cleared.

    `slots[definition]` gives the slot's number, and the bytes to send with it. Those are empty if
    the receiver has the definition already.
    """

    def __missing__(self, definition: bytes) -> tuple[int, bytes]:
        if len(definition) > _LONGEST_KEPT:
            return 0, definition
        if len(self) == SLOTS - 1:
            self.clear()
        number = len(self) + 1
        self[definition] = number, b""
        return number, definition


class Table(dict[int, T]):
    """The receiver's table, by slot. If a definition is refused, each frame that uses it fails."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read
        self._refusals: dict[int, str] = {}

    def __missing__(self, slot: int) -> T:
        raise RequestError(self._refusals.get(slot, f"slot {slot} has no definition"))

    def define(self, slot: int, definition: Any) -> None:
        self.pop(slot, None)
        try:
            if slot and len(definition) > _LONGEST_KEPT:
                raise RequestError(f"a definition of over {_LONGEST_KEPT} bytes needs slot 0")
            self[slot] = self._read(definition)
        except RequestError as error:
            self._refusals[slot] = str(error)
