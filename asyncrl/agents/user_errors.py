"""Telling the user what their own code raised or returned, when it is tried before a run."""

import traceback
from typing import Any

import asyncrl


def raised(culprit: str, error: Exception) -> asyncrl.ConfigError:
    headline = traceback.format_exception_only(error)[0].strip()
    trace = "".join(traceback.format_exception(error)).rstrip()
    return asyncrl.ConfigError(f"{culprit} raised {headline}\n\n{trace}")


def shapes_of(nest: Any, with_dtypes: bool = False) -> str:
    if isinstance(nest, dict):
        parts = (f"{key!r}: {shapes_of(part, with_dtypes)}" for key, part in nest.items())
        return f"{{{', '.join(parts)}}}"
    if isinstance(nest, tuple | list):
        return f"[{', '.join(shapes_of(part, with_dtypes) for part in nest[:8])}]"
    if not hasattr(nest, "is_floating_point"):  # Workers import this, and so it needs no torch.
        return "None" if nest is None else f"a {type(nest).__name__}"
    dtype = str(nest.dtype).removeprefix("torch.") if with_dtypes else "shape"
    return f"{dtype} {tuple(nest.shape)}"
