"""A handle to a served replay."""

from typing import Any

from asyncrl.client.connection import Connection
from asyncrl.client.requests import Reply, request
from asyncrl.nests.nest import Array, Nest
from asyncrl.protocol.bodies import Body, ReplayAdd, ReplayPrioritize, ReplaySample
from asyncrl.protocol.messages import Op
from asyncrl.replay.buffer import Replay, Sample


class ReplayHandle:
    """The methods of `Replay`, awaited. `samples_per_insert` may make adds or samples wait."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    def add(self, item: Nest, priority: float | None = None) -> Reply[int]:
        return self._request(Op.REPLAY_ADD, ReplayAdd("item", item, priority))

    def add_many(self, items: Nest, priorities: Any = None) -> Reply[Array]:
        return self._request(Op.REPLAY_ADD, ReplayAdd("many", items, priorities))

    def add_episode(self, steps: Nest, priorities: Any = None) -> Reply[Array]:
        return self._request(Op.REPLAY_ADD, ReplayAdd("episode", steps, priorities))

    async def drain(self, local: Replay) -> None:
        """Move a local buffer's items here, with their priorities and episodes.

        If this raises, the local buffer still has them.
        """
        state = local.state_dict()
        await self._request(Op.REPLAY_ADD, ReplayAdd("buffer", state, None))
        local.drop_state(state)

    async def sample(
        self,
        n: int,
        beta: float = 0.4,
        *,
        window: tuple[int, int] | None = None,
        min_size: int | None = None,
    ) -> Sample:
        """Wait for `min_size` items, `n` by default, and draw `n`."""
        drawn = await self._request(Op.REPLAY_SAMPLE, ReplaySample(n, beta, window, min_size))
        return Sample(*drawn)

    def prioritize(self, ids: Any, priorities: Any) -> Reply[None]:
        return self._request(Op.REPLAY_PRIORITIZE, ReplayPrioritize(ids, priorities))

    def size(self) -> Reply[int]:
        return request(self._connection, Op.REPLAY_SIZE, self._name)

    def _request(self, op: Op, body: Body) -> Reply[Nest]:
        return request(self._connection, op, self._name, body.as_nest())
