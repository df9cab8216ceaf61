"""The memory that a nest takes in this process, with Python's and NumPy's own objects."""

import sys

import numpy as np

from asyncrl.nests.nest import Array, Nest

_ALIGNMENT = 16
_SMALL_BYTES = 512  # Python's allocator leaves larger blocks to malloc, which adds a header.
_MAPPED_BYTES = 128 << 10  # From here, malloc may give whole pages.
_PAGE_BYTES = 4096
_VIEW_BYTES = 1024  # the objects between an array and the frame that it came in
_SHARED_BUFFER_BYTES = 8192  # ZeroMQ leaves smaller frames in a buffer of this size.


def footprint(nest: Nest) -> int:
    """In bytes, for a plain nest. A string that several places share counts for each."""
    kind = type(nest)
    if nest is None or kind is bool or (kind is int and -5 <= nest <= 256):
        return 0  # Python has one of each.
    if kind is np.ndarray:
        return _array_footprint(nest)
    size = _allocated(sys.getsizeof(nest))
    if kind is dict:
        size += sum(map(footprint, nest.values()))
    if kind is dict or kind is tuple or kind is list:
        size += sum(map(footprint, nest))
    if kind is str and not nest.isascii():
        size += _allocated(len(nest.encode(errors="replace")))  # kept once it has been sent
    return size


def _array_footprint(array: Array) -> int:
    shape_and_strides = _ALIGNMENT * (array.ndim + 1)
    size = _allocated(np.ndarray.__basicsize__) + shape_and_strides
    if array.dtype.hasobject:
        return 2 * size + _allocated(array.nbytes) + sum(map(footprint, array.flat))
    if array.flags.owndata:
        return size + _allocated(array.nbytes + _ALIGNMENT)
    return size + _VIEW_BYTES + _allocated(max(array.nbytes, _SHARED_BUFFER_BYTES))


def _allocated(size: int) -> int:
    if size > _SMALL_BYTES:
        size += _PAGE_BYTES if size >= _MAPPED_BYTES else _ALIGNMENT
    return size + -size % _ALIGNMENT
