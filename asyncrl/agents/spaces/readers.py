"""How an actor turns observations into what it sends, for a network of the user's."""

from typing import Any

import numpy as np
from gymnasium import spaces

import asyncrl
from asyncrl.agents.spaces.images import rows_of
from asyncrl.agents.spaces.observations import (
    FIXED,
    ColumnAt,
    Features,
    Reader,
    name_of,
    parts_of,
    structured_as,
)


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

    def read(self, column_at: ColumnAt) -> Features:
        return tuple(_as_declared(column_at(path), part) for path, part in self._parts)

    def structured(self, leaves: Any) -> Any:
        """Put the leaves, or batches of them, back into the space's dicts and tuples."""
        return structured_as(self.space, iter(leaves))


class Packed(Reader):
    """For a network that collates: the whole observation as bytes, whatever its shapes are.

    With `only_its_keys`, the keys that a Dict space lacks are left out.
    """

    def __init__(self, space: Any, only_its_keys: bool = False) -> None:
        self.space = space
        self._keys = list(space) if only_its_keys and isinstance(space, spaces.Dict) else None

    def read(self, column_at: ColumnAt) -> Features:
        observations = column_at(())
        if self._keys:
            observations = [{key: one[key] for key in self._keys} for one in observations]
        return (np.array([packed(observation) for observation in observations], object),)


def packed(observation: Any) -> bytes:
    try:
        return asyncrl.to_bytes(observation)
    except asyncrl.RequestError as error:
        raise asyncrl.ConfigError(f"the observation cannot be sent: {error}") from None


def _as_declared(values: Any, space: Any) -> Any:
    given = rows_of(values, space.shape)
    array = given.astype(space.dtype, copy=False)
    if array.dtype.kind != "f" and array.dtype != given.dtype and (array != given).any():
        raise asyncrl.ConfigError(
            f"the observation holds {given.dtype} values from {given.min():g} to {given.max():g}, "
            f"which its space's {space.dtype} cannot; declare the space as the values are"
        )
    return array
