"""Nests: tuples, lists and dicts of arrays, numbers, strings, bytes and None."""

import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from asyncrl.errors import FORGOTTEN_AWAIT, RequestError
from asyncrl.nests.named import travels_as

Nest: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

RAW_KINDS = "biufcSUMm"
"""The kinds of dtype whose bytes are their whole value."""
CONTAINERS: tuple[type, ...] = tuple, list, dict
"""A plain nest has these, and the stand-ins of named tuples."""
MAX_DEPTH = 200
"""The deepest nesting that any limit may allow. It also stops a nest that contains itself."""

_WHAT_TRAVELS = "use tuples, lists and dicts of arrays, tensors, numbers, strings, bytes and None"
_PLAIN = frozenset({type(None), bool, int, float, complex, bytes, tuple, list})
_BASES: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (int, int),
    (float, float),
    (bytes | bytearray, bytes),
    (list, list),
)


def plain(value: Any) -> Any:
    """Return one node as an exact built-in or NumPy type, or refuse it. Arrays are not copied.

    A named tuple becomes an instance of its stand-in; see `named`.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is np.ndarray and value.dtype.kind in RAW_KINDS:
        return value
    if kind is str and value.isascii():
        return value
    if kind is dict and (not value or all(type(key) is str and key.isascii() for key in value)):
        return value
    return _convert(value)


def _convert(value: object) -> Any:
    # A tensor can only exist once its owner has imported torch.
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _from_tensor(value)
    if isinstance(value, np.ndarray):
        return _plain_array(value)
    if isinstance(value, str):
        return _plain_text(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcMm":
        return value
    if isinstance(value, Mapping):
        return {_plain_key(key): item for key, item in value.items()}
    if isinstance(value, tuple):
        return _plain_tuple(value)
    for base, convert in _BASES:
        if isinstance(value, base):
            return convert(value)
    if is_array_like(value):
        return _plain_array(np.asarray(value))
    if isinstance(value, Coroutine):
        raise RequestError(FORGOTTEN_AWAIT)
    fix = getattr(type(value), "_instead_of_travelling", _WHAT_TRAVELS)
    raise RequestError(f"a value of type {type(value).__qualname__} cannot travel; {fix}")


def is_array_like(value: object) -> bool:
    """Whether NumPy can read it as an array, as it can those of JAX and Pillow."""
    return hasattr(type(value), "__array__") or hasattr(value, "__array_interface__")


def _plain_array(array: Array) -> Array:
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise RequestError("a MaskedArray cannot travel; send its data and its mask")
        array = np.asarray(array)
    if array.dtype.kind in RAW_KINDS:
        return array
    if array.dtype.kind in "OT" and all(isinstance(item, str | bytes) for item in array.flat):
        return text_array([plain(item) for item in array.flat]).reshape(array.shape)
    raise RequestError(f"an array of dtype {array.dtype} cannot travel; use a numeric dtype")


def _plain_tuple(value: Any) -> Any:
    kind = travels_as(value.__class__)
    is_named = kind is not tuple and len(kind._fields) == len(value)
    return kind._make(value) if is_named else tuple(value)


def _plain_text(text: str) -> str:
    try:
        return str.encode(text).decode()
    except UnicodeEncodeError as error:
        raise RequestError(f"a string that is not valid Unicode cannot travel: {error}") from None


def _plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return _plain_text(key)
    if isinstance(key, int | np.integer) and -(1 << 63) <= int(key) < 1 << 64:
        return key if isinstance(key, bool) else int(key)
    raise RequestError(
        f"a dict key of type {type(key).__qualname__} cannot travel; use strings or 64-bit integers"
    )


def _from_tensor(tensor: Any) -> Array:
    try:
        is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4
        if is_narrow_float and tensor.dtype is not sys.modules["torch"].float16:
            tensor = tensor.float()  # NumPy has no bfloat16, and no floats of 8 bits.
        return tensor.numpy(force=True)
    except (TypeError, NotImplementedError) as error:
        raise RequestError(f"this {tensor.dtype} tensor cannot travel: {error}") from None


def text_array(items: list[str | bytes]) -> Array:
    """Strings stack as objects, because NumPy's own string dtypes drop trailing NULs."""
    array = np.empty(len(items), object)
    array[:] = items
    return array


def too_deep() -> RequestError:
    return RequestError("the nest is deeper than the limit nest_depth, or contains itself")


def snapshot(nest: Nest, depth: int = MAX_DEPTH) -> Nest:
    """Return a plain copy that shares no memory with `nest`, or refuse what cannot travel."""
    nest = plain(nest)
    kind = type(nest)
    if kind is np.ndarray:
        return nest.copy()
    if not issubclass(kind, CONTAINERS):
        return nest
    if depth == 0:
        raise too_deep()
    if kind is dict:
        return {key: snapshot(item, depth - 1) for key, item in nest.items()}
    items = [snapshot(item, depth - 1) for item in nest]
    return items if kind is list else tuple_like(nest, items)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the matching leaves of nests that have one structure. None stays."""
    if type(nest) is np.ndarray:
        return function(nest, *others)
    if not others and type(nest) is tuple:
        return tuple([map_leaves(function, item) for item in nest])
    if isinstance(nest, dict):
        return {
            key: map_leaves(function, item, *[other[key] for other in others])
            for key, item in nest.items()
        }
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, *group) for group in zip(nest, *others, strict=True)]
        return items if isinstance(nest, list) else tuple_like(nest, items)
    return None if nest is None else function(nest, *others)


def map_by_example(function: Callable[[Any, Any], Any], nest: Nest, example: Nest) -> Nest:
    """Apply `function` to each leaf, and to the example's value in the same place, or None."""
    if isinstance(nest, dict):
        known = example if isinstance(example, Mapping) else {}
        return {key: map_by_example(function, item, known.get(key)) for key, item in nest.items()}
    if not isinstance(nest, tuple | list):
        return function(nest, example)
    places = dict(enumerate(example)) if isinstance(example, tuple | list) else {}
    items = [map_by_example(function, item, places.get(index)) for index, item in enumerate(nest)]
    if isinstance(nest, list):
        return items
    has_same_fields = getattr(example, "_fields", None) == getattr(nest, "_fields", ())
    return tuple_like(example if has_same_fields else nest, items)


def tuple_like(original: Any, items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the original's kind. Named tuples keep their names, and so do torch's."""
    if hasattr(original, "_make"):
        return original._make(items)
    return type(original)(items) if hasattr(original, "n_fields") else tuple(items)


def leaves(nest: Nest) -> Iterator[Any]:
    if isinstance(nest, dict | tuple | list):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(item)
    else:
        yield nest
