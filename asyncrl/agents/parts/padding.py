"""Rows of different lengths as one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pad(rows: Sequence[NDArray[Any]], length: int | None = None) -> NDArray[Any]:
    """Stack, with zeros after each row, up to `length` or else the longest."""
    padded = np.zeros((len(rows), length or max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
