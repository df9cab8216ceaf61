"""How an actor turns observations into what it sends, for each kind of network.

The `Conventions` say how spaces are read, and so what the weights mean. Actors take them from the
server, since a worker may have been given another config than the run's own.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import asyncrl
from asyncrl.agents.spaces.images import rows_of
from asyncrl.agents.spaces.observations import (
    FIXED,
    Features,
    Observations,
    Path,
    Reader,
    name_of,
    parts_of,
)

_FUNCTION = "conventions"


class Conventions(NamedTuple):
    channel_axis: str
    scale_wide_actions: bool
    reading: str = "features"
    """"features" for a built-in network. A user's gets "leaves", or "packed" if it collates."""
    state_size: int = 0


def expose_conventions(
    server: asyncrl.Server, config: asyncrl.Config, reading: str = "features", state_size: int = 0
) -> None:
    async def give() -> tuple[str, bool, str, int]:
        return config.env.channel_axis, config.env.scale_wide_actions, reading, state_size

    server.expose(_FUNCTION, give)


async def servers_conventions(client: asyncrl.Client) -> Conventions:
    return Conventions(*await client.call(_FUNCTION))


class Leaves(Reader):
    """For a network of the user's: the observation's own arrays, in the dtypes of their spaces."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self._parts = list(parts_of(space))
        for path, part in self._parts:
            if not isinstance(part, FIXED):
                raise asyncrl.ConfigError(
                    f"{name_of(path)}, of the space {part}, cannot be stacked, so settings.network "
                    "needs a static method collate(observations)"
                )

    def _read(self, column_at: Callable[[Path], Any]) -> Features:
        return tuple(_as_declared(column_at(path), part) for path, part in self._parts)

    def structured(self, leaves: Any) -> Any:
        """Put the leaves, or batches of them, back into the space's dicts and tuples."""
        return _structured(self.space, iter(leaves))


class Packed(Reader):
    """For a network that collates: the whole observation as bytes, whatever its shapes are."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space

    def _read(self, column_at: Callable[[Path], Any]) -> Features:
        return (np.array([packed(observation) for observation in column_at(())], object),)


def packed(observation: Any) -> bytes:
    try:
        return asyncrl.to_bytes(observation)
    except asyncrl.RequestError as error:
        raise asyncrl.ConfigError(f"the observation cannot be sent: {error}") from None


def reader_for(space: spaces.Space[Any], conventions: Conventions) -> Reader:
    if conventions.reading == "features":
        return Observations(space, conventions.channel_axis)
    return Leaves(space) if conventions.reading == "leaves" else Packed(space)


def _as_declared(values: Any, space: Any) -> Any:
    given = rows_of(values, space.shape)
    array = given.astype(space.dtype, copy=False)
    if array.dtype.kind != "f" and array.dtype != given.dtype and (array != given).any():
        raise asyncrl.ConfigError(
            f"the observation holds {given.dtype} values from {given.min():g} to {given.max():g}, "
            f"which its space's {space.dtype} cannot; declare the space as the values are"
        )
    return array


def _structured(space: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        parts = {key: _structured(space[key], leaves) for key in sorted(space.spaces, key=str)}
        return {key: parts[key] for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple([_structured(part, leaves) for part in space.spaces])
    return next(leaves)
