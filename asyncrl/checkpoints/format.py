"""One checkpoint as files; see docs/checkpoints.md for the format."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from asyncrl.checkpoints.migrations import FORMAT, is_readable, migrate_store, refusal
from asyncrl.checkpoints.state_file import read_state, write_state
from asyncrl.errors import CheckpointError, RequestError
from asyncrl.files import sync
from asyncrl.models.model import Weights, as_weights, is_numeric_array
from asyncrl.nests.codec import decode, pack
from asyncrl.nests.nest import Nest, plain, snapshot

MANIFEST = "manifest.json"
_STATE = "state.msgpack"
_FILE_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,99}")


class NewerFormat(CheckpointError):
    """A checkpoint of a newer format. It is not damaged, so an older one must not replace it."""


@dataclass
class Checkpoint:
    """A server's state at one moment."""

    weights: dict[str, Weights]
    """Each key's weights."""
    versions: dict[str, int]
    store: dict[str, Nest]
    replays: dict[str, Nest] = field(default_factory=dict)
    name: str | None = None
    path: Path = field(default_factory=Path)


class SavedKey(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    """The safetensors file that has its weights."""
    version: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint holds. The file has one more field, `sha256`: the checksum of these."""

    format: int
    name: str | None
    keys: dict[str, SavedKey]
    files: dict[str, str]
    """The SHA-256 of each other file, by its name."""


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Write into an empty folder, and sync it."""
    keys: dict[str, SavedKey] = {}
    for index, (key, weights) in enumerate(checkpoint.weights.items()):
        stem = key if _FILE_NAME.fullmatch(key) and "." not in key else f"key.{index}"
        keys[key] = SavedKey(file=f"{stem}.safetensors", version=checkpoint.versions[key])
        write_weights(weights, folder / keys[key].file)
    _write_frames(checkpoint, folder / _STATE)
    files = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
    _write_manifest(Manifest(format=FORMAT, name=checkpoint.name, keys=keys, files=files), folder)
    for path in [*folder.iterdir(), folder]:
        sync(path)


def read_manifest(folder: Path) -> Manifest:
    # The checksum and the format come first, since a newer format may have other fields.
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        whole = fields.pop("sha256") == _manifest_checksum(fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        whole = False
    if not whole:
        raise CheckpointError(f"{folder / MANIFEST} is missing, cut or altered")
    if not is_readable(fields.get("format")):
        raise NewerFormat(refusal(folder, fields.get("format")))
    try:
        return msgspec.convert(fields, Manifest, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from None


def read_checkpoint(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)

    def checked(name: str) -> Path:
        path = folder / name
        if not _FILE_NAME.fullmatch(name) or _checksum(path) != manifest.files[name]:
            raise CheckpointError(f"{path} is cut or altered: its checksum does not match")
        return path

    try:
        keys = manifest.keys.items()
        weights = {key: read_weights(checked(saved.file)) for key, saved in keys}
        state = _read_frames(checked(_STATE))
        migrate_store(state["store"], manifest.format)
        return Checkpoint(
            weights=weights,
            versions={key: saved.version for key, saved in keys},
            store=state["store"],
            replays=state["replays"],
            name=manifest.name,
            path=folder,
        )
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RequestError,
        msgpack.UnpackException,
        safetensors.SafetensorError,
    ) as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from None


def _write_manifest(manifest: Manifest, folder: Path) -> None:
    # The hook is for a subclass of str or int, such as NumPy's str.
    fields = msgspec.to_builtins(manifest, enc_hook=plain)
    fields["sha256"] = _manifest_checksum(fields)
    (folder / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="ascii")


def _write_frames(checkpoint: Checkpoint, path: Path) -> None:
    with path.open("wb") as file:
        write_state(checkpoint.store, checkpoint.replays, file)


def _read_frames(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return read_state(file)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


# A key's weights, as a safetensors file

_ENCODED = ".msgpack"
"""What safetensors cannot hold, such as a module's extra state, is encoded and gets this suffix."""
_STORED_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


def save_weights(weights: Weights, path: str | os.PathLike[str]) -> None:
    """Write a state dict, whole or not at all. The folder is made if it is missing."""
    path = Path(path)
    checked = as_weights(snapshot(dict(weights)))
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        write_weights(checked, partial)
        sync(partial)
        partial.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise CheckpointError(f"cannot write the weights {path}: {error}") from None


def load_weights(path: str | os.PathLike[str]) -> Weights:
    """Read a safetensors file. Floats that NumPy lacks, such as bfloat16, become float32."""
    try:
        return read_weights(Path(path))
    except (OSError, ImportError, RequestError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot read the weights {path}: {error}") from None


def write_weights(weights: Weights, path: Path) -> None:
    arrays = {}
    for name, value in weights.items():
        if is_numeric_array(value) and value.dtype.name in _STORED_DTYPES:
            # The NumPy writer reads an array's memory as if it were contiguous.
            arrays[name] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        else:
            arrays[name + _ENCODED] = np.frombuffer(pack(value), np.uint8)
    path.touch()
    usual_mode = path.stat().st_mode
    safetensors.numpy.save_file(arrays, path)
    path.chmod(usual_mode)  # safetensors makes its files private, whatever the umask.


def read_weights(path: Path) -> Weights:
    with safetensors.safe_open(path, "numpy") as file:
        dtypes = [file.get_slice(name).get_dtype() for name in file.keys()]  # noqa: SIM118
    needs_torch = any(dtype.startswith(("BF16", "F8")) for dtype in dtypes)  # NumPy lacks those.
    weights: Weights = {}
    with safetensors.safe_open(path, "torch" if needs_torch else "numpy") as file:
        for stored in file.keys():  # noqa: SIM118
            array = plain(file.get_tensor(stored))
            is_encoded = stored.endswith(_ENCODED) and array.dtype == np.uint8
            name = stored.removesuffix(_ENCODED) if is_encoded else stored
            weights[name] = decode([array.data]) if is_encoded else array
    return weights
