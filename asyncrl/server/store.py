"""The shared store's requests. Each runs between two turns of the loop, so each is atomic."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from asyncrl.errors import RequestError
from asyncrl.nests.nest import Nest
from asyncrl.protocol.server_session import Request
from asyncrl.server.store_values import Values, check_key, is_number, same


class Store:
    def __init__(self, max_bytes: int) -> None:
        self.values = Values(max_bytes)
        self._waits: dict[str, dict[asyncio.Future[Nest], Callable[[Nest], bool]]] = {}

    def stats(self) -> dict[str, int]:
        return {"keys": len(self.values.items), "bytes": self.values.bytes}

    def set_all(self, mapping: Mapping[str, Nest]) -> None:
        self.values.update(mapping)
        self._changed(mapping)

    def get(self, request: Request) -> dict[str, Nest]:
        """Those of the keys that exist."""
        for key in request.body:
            check_key(key)
        return {key: self.values.items[key] for key in request.body if key in self.values.items}

    def update(self, request: Request) -> None:
        self.set_all(request.body)

    def increment(self, request: Request) -> Nest:
        key, amount = request.body
        check_key(key)
        value = self.values.increment(key, amount)
        self._changed([key])
        return value

    def delete(self, request: Request) -> None:
        check_key(request.body)
        self.values.delete(request.body)

    def wait(self, request: Request) -> asyncio.Future[Nest]:
        key, condition = request.body
        check_key(key)
        if not is_number(condition.get("at_least", 0)):
            raise RequestError(f"at_least must be a number, not {condition['at_least']!r}")

        def holds(value: Nest) -> bool:
            if "equals" in condition:
                return same(value, condition["equals"])
            return "at_least" not in condition or (
                is_number(value) and value >= condition["at_least"]
            )

        def leave(future: asyncio.Future[Nest]) -> None:
            del self._waits[key][future]
            if not self._waits[key]:
                del self._waits[key]

        future = asyncio.get_running_loop().create_future()
        if key in self.values.items and holds(self.values.items[key]):
            future.set_result(self.values.items[key])
        else:
            self._waits.setdefault(key, {})[future] = holds
            future.add_done_callback(leave)
        return future

    def _changed(self, keys: Iterable[str]) -> None:
        for key in keys:
            value = self.values.items[key]
            for future, holds in self._waits.get(key, {}).items():
                if not future.done() and holds(value):
                    future.set_result(value)
