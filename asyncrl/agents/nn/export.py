"""A greedy policy as one torch module that can be exported. It takes raw observations."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.encoders import Inputs
from asyncrl.agents.nn.own_network import examples_of
from asyncrl.agents.nn.policies import PolicyNetwork
from asyncrl.agents.spaces.images import image_layout
from asyncrl.agents.spaces.observations import FIXED, Observations, Path, name_of, parts_of
from asyncrl.agents.spaces.readers import Leaves

RESETS = 5
"""How many of an environment's first observations an export looks at."""
_EXTRAS = "present", "mask", "state"

Example = dict[str, NDArray[Any]]
Exportable = tuple[nn.Module, list[Example], list[str]]
"""A module, two batches of different sizes for it, and the names of its ragged inputs."""


class GreedyPolicy(nn.Module):
    """Its inputs are the observation's leaves, then those of `_EXTRAS` that it has.

    For a network that collates, the leaves are those of the collated batch. Otherwise candidates
    are padded. `to_env` turns the network's actions into the environment's, by output name.
    """

    def __init__(
        self,
        network: PolicyNetwork,
        seat: asyncrl.Seat,
        to_env: Callable[[Tensor], dict[str, Tensor]] = lambda actions: {"action": actions},
    ) -> None:
        super().__init__()
        self.network = network.eval()
        self._seat = seat
        self._to_env = to_env
        self._has_mask = seat.has_masks and network.follows_masks
        self._candidates = candidates = network.candidates
        self._collates = network.encoder.reading == "packed"
        if self._collates:
            self._collated = network.inputs_for(examples_of(seat, 2))[0]
            return
        self._fixed = seat.observation_space
        self._of_each: list[tuple[Path, Any]] = []
        if candidates:
            self._fixed = candidates.others
            self._of_each = [((candidates.key, *path), part) for path, part in candidates.parts]
        self._parts = list(parts_of(self._fixed))
        for path, part in self._parts + self._of_each:
            if not isinstance(part, FIXED):
                raise asyncrl.ConfigError(
                    f"cannot export a policy whose {name_of(path)} is of {part}: ONNX needs "
                    "fixed shapes, or a settings.network with a collate"
                )

    def exportable(self) -> Exportable:
        examples = [self._example(examples_of(self._seat, 3)), self._larger_example()]
        ragged = [name for name in examples[0] if name not in _EXTRAS] if self._collates else []
        if self._candidates:
            ragged += ["present", "mask"]
        return self, examples, ragged

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        leaves = list(inputs)
        state = leaves.pop() if self.network.state_size else None
        mask = leaves.pop() if self._has_mask else None
        if self._candidates:
            present = leaves.pop()
            mask = present if mask is None else mask & present
            encoders_inputs = *self._inputs(leaves, present), present, mask
        else:
            encoders_inputs = tuple(self._inputs(leaves))
        actions, state = self.network.choose(encoders_inputs, mask, state)
        return self._to_env(actions) | ({} if state is None else {"next_state": state})

    def _larger_example(self) -> Example:
        """The second example batch. torch makes an axis of length 0 or 1 static.

        A set may be that small at every reset, so samples of the space are added, if the network
        takes them.
        """
        observations = examples_of(self._seat, RESETS)
        if self._collates:
            samples = examples_of(dataclasses.replace(self._seat, observations=[]), RESETS)
            with contextlib.suppress(Exception):
                example = self._example(observations + samples)
                self(asyncrl.to_torch(list(example.values())))
                return example
        example = self._example(observations)
        if empty := [name for name, array in example.items() if not array.size]:
            raise asyncrl.ConfigError(
                f"cannot export: {empty[0]} is empty at each reset, and the network does not take "
                "the samples of the observation space"
            )
        return example

    def _example(self, observations: list[Any]) -> Example:
        rows = len(observations)
        if self._collates:
            collated, *flags = self.network.inputs_for(observations)
            example = dict(arrays_of(collated))
        else:
            columns = Leaves(self._fixed).stack(observations)
            leaves = [(path, one) for (path, _), one in zip(self._parts, columns, strict=True)]
            flags = [np.ones((rows, rows + 4), bool)]  # Each example has a length of its own.
            for path, part in self._of_each:
                leaves.append((path, np.zeros((*flags[0].shape, *part.shape), part.dtype)))
            example = {_input_name(path): leaf for path, leaf in leaves}
        if self._candidates:
            example["present"] = flags[0]
        if self._has_mask:
            width = flags[0].shape[1] if self._candidates else self.network.masks.width
            example["mask"] = np.ones((rows, width), bool)
        if self.network.state_size:
            example["state"] = np.zeros((rows, self.network.state_size), np.float32)
        return example

    def _inputs(self, leaves: list[Tensor], present: Tensor | None = None) -> Inputs:
        reader: Any = self.network.encoder.reader
        if self._collates:
            return [like(self._collated, iter(leaves))]
        if isinstance(reader, Leaves):
            return leaves
        if present is None:
            return self._features(leaves, reader)
        fixed, padded = leaves[: len(self._parts)], leaves[len(self._parts) :]
        vectors = []
        for leaf, (_, part) in zip(padded, self._of_each, strict=True):
            vectors += _vectors(leaf.reshape(-1, math.prod(part.shape)), part)
        real = torch.cat(vectors, 1).unflatten(0, present.shape)[present]
        return [*(self._features(fixed, reader.others) if fixed else ()), real]

    def _features(self, leaves: list[Tensor], reader: Observations) -> Inputs:
        rows = leaves[0].shape[0]
        vectors, images = [], []
        for leaf, (_, part) in zip(leaves, self._parts, strict=True):
            if isinstance(part, spaces.Box) and (layout := image_layout(part, reader.channel_axis)):
                planes = leaf.movedim(-1, -3) if layout.channels_last else leaf
                images.append(planes.float().reshape(rows, -1, *layout.size))
            else:
                vectors += _vectors(leaf.reshape(rows, -1), part)
        return [torch.cat(vectors, 1) if vectors else torch.zeros(rows, 0), *images]


def _vectors(values: Tensor, space: Any) -> list[Tensor]:
    """What `Observations` does in NumPy: discrete values become one-hot."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return [values.float()]
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    starts = np.ravel(space.start).tolist()
    return [
        (values[:, index, None].long() == torch.arange(start, start + size)).float()
        for index, (start, size) in enumerate(zip(starts, sizes, strict=True))
    ]


def _input_name(path: Path) -> str:
    return ".".join(map(str, ["observation", *path]))


def arrays_of(nest: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """Each array of a collated batch, by its input's name. Numbers count too, as they may vary."""
    if isinstance(nest, dict | tuple | list):
        keys = nest if isinstance(nest, dict) else range(len(nest))
        for key, name in zip(keys, getattr(nest, "_fields", keys), strict=True):
            yield from arrays_of(nest[key], (*path, name))
    elif isinstance(nest, Tensor | np.ndarray | np.generic | int | float):
        yield _input_name(path), np.array(nest.numpy() if isinstance(nest, Tensor) else nest)
    elif nest is not None:
        raise asyncrl.ConfigError(
            f"cannot export: collate returned a {type(nest).__name__}, and ONNX takes only arrays"
        )


def like(nest: Any, leaves: Iterator[Tensor]) -> Any:
    """A collated batch, with these in place of its `arrays_of`."""
    if isinstance(nest, dict):
        return {key: like(part, leaves) for key, part in nest.items()}
    if isinstance(nest, tuple | list):
        parts = [like(part, leaves) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    if nest is None:
        return None
    return next(leaves).item() if isinstance(nest, int | float) else next(leaves)
