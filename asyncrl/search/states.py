"""The states of many trees, kept where they are: a tensor never leaves its device."""

import sys
import threading
from typing import Any

import numpy as np

from asyncrl.nests.nest import Array, Nest, leaves, map_leaves

_MOST_SPARE_BYTES = 1 << 29


class _Spare(threading.local):
    """The memory of a thread's last search, kept for its next one.

    On a card, torch keeps freed memory by itself. On the CPU, freed memory goes back to the system,
    and touching new pages costs more than the rest of a search.
    """

    blocks: tuple[Array, ...] = ()


_spare = _Spare()


class States:
    """Each leaf is one array of (nodes, rows, ...)."""

    def __init__(self, roots: Nest, rows: int, nodes: int) -> None:
        self._rows = rows
        self._like = next((leaf for leaf in leaves(roots) if _is_tensor(leaf)), None)
        self._blocks: list[Array] = []
        spare, _spare.blocks = list(_spare.blocks), ()  # `expand` may search too.
        self._store = map_leaves(lambda leaf: self._empty(leaf, nodes, spare), roots)
        self.put(0, roots)

    def release(self) -> None:
        """End the search, so that another may reuse the memory of its states."""
        if sum(map(len, self._blocks)) <= _MOST_SPARE_BYTES:
            _spare.blocks = tuple(self._blocks)

    def put(self, node: int, states: Nest) -> None:
        def write(store: Any, leaf: Any) -> Any:
            leaf = self._with_rows(leaf)
            if leaf.shape != store.shape[1:] or _is_tensor(leaf) != _is_tensor(store):
                raise ValueError(
                    f"expand gave a state of {_kind(leaf)}, for roots of {_kind(store[0])}"
                )
            if leaf.dtype != store.dtype:
                store = _promoted(store, leaf)
            store[node] = leaf.detach() if _is_tensor(leaf) else leaf
            return store

        try:
            self._store = map_leaves(write, self._store, states)
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"expand's states are not laid out as the roots' are: {error}"
            ) from None

    def take(self, nodes: Array, rows: Array) -> Nest:
        """The states of these nodes, as copies that `expand` may change."""
        places = nodes * self._rows + rows
        on_device = self.beside(places)

        def read(store: Any) -> Any:
            if _is_tensor(store):  # It copies whole rows, which indexing does number by number.
                return store.flatten(0, 1).index_select(0, on_device)
            return store[nodes, rows]

        return map_leaves(read, self._store)

    def beside(self, numbers: Array) -> Any:
        """The numbers as a tensor on the states' device, if the states are tensors."""
        if self._like is None:
            return numbers
        return sys.modules["torch"].from_numpy(numbers).to(self._like.device)

    def _empty(self, leaf: Any, nodes: int, spare: list[Array]) -> Any:
        leaf = self._with_rows(leaf)
        shape = nodes, *leaf.shape
        if not _is_tensor(leaf):
            return np.zeros(shape, leaf.dtype)
        if leaf.device.type != "cpu" or not leaf.numel():
            return leaf.new_empty(shape)
        size = nodes * leaf.numel() * leaf.element_size()
        if not spare or len(block := spare.pop(0)) < size:
            block = np.empty(size, np.uint8)  # NumPy asks for huge pages, and torch does not.
        self._blocks.append(block)
        return sys.modules["torch"].from_numpy(block[:size]).view(leaf.dtype).view(shape)

    def _with_rows(self, leaf: Any) -> Any:
        leaf = leaf if _is_tensor(leaf) else np.asarray(leaf)
        if not leaf.ndim:
            return leaf.expand(self._rows) if _is_tensor(leaf) else np.full(self._rows, leaf)
        if len(leaf) != self._rows:
            raise ValueError(f"a state of {_kind(leaf)} lacks the axis of {self._rows} rows")
        return leaf


def on_host(values: Any, dtype: type) -> Array:
    if _is_tensor(values):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bfloat16.
    return np.asarray(values).astype(dtype, copy=False)


def _is_tensor(value: Any) -> bool:
    """It does not import torch. If the value is a tensor, torch is imported already."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _promoted(store: Any, leaf: Any) -> Any:
    """Widen the store's dtype if need be. Roots of integers may have children of floats."""
    if _is_tensor(store):
        return store.to(sys.modules["torch"].promote_types(store.dtype, leaf.dtype))
    return store.astype(np.promote_types(store.dtype, leaf.dtype), copy=False)


def _kind(leaf: Any) -> str:
    return f"{'a tensor' if _is_tensor(leaf) else 'an array'} of shape {tuple(leaf.shape)}"
