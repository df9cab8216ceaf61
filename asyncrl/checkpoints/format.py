"""One checkpoint as files; see docs/checkpoints.md for the format."""

import hashlib
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import safetensors
import safetensors.numpy

from asyncrl.errors import CheckpointError, RequestError
from asyncrl.files import sync
from asyncrl.models.model import Weights
from asyncrl.nests.codec import Frames, decode, encode
from asyncrl.nests.nest import Nest

FORMAT = 1
MANIFEST = "manifest.json"
_STATE = "state.msgpack"
_CHUNK_BYTES = 16 << 20
_FILE_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,99}")


class NewerFormat(CheckpointError):
    """The checkpoint is whole, so falling back to an older one would throw work away."""


@dataclass
class Checkpoint:
    """A server's state at one moment."""

    weights: dict[str, Weights]
    """By key."""
    versions: dict[str, int]
    store: dict[str, Nest]
    replays: dict[str, Nest] = field(default_factory=dict)
    name: str | None = None
    path: Path = field(default_factory=Path)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Write into an empty folder, and sync it."""
    keys: dict[str, Any] = {}
    for index, (key, weights) in enumerate(checkpoint.weights.items()):
        stem = key if _FILE_NAME.fullmatch(key) and "." not in key else f"key.{index}"
        keys[key] = {"file": f"{stem}.safetensors", "version": checkpoint.versions[key]}
        # The NumPy writer reads an array's memory as if it were contiguous.
        packed = {name: np.asarray(array, order="C") for name, array in weights.items()}
        safetensors.numpy.save_file(packed, folder / f"{stem}.safetensors")
    state = {"store": checkpoint.store, "replays": checkpoint.replays}
    _write_frames(encode(state, copy=False), folder / _STATE)
    for key in keys.values():  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / _STATE, folder / key["file"])
    files = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
    manifest = {"format": FORMAT, "name": checkpoint.name, "keys": keys, "files": files}
    signed = manifest | {"sha256": _manifest_checksum(manifest)}
    (folder / MANIFEST).write_text(json.dumps(signed, indent=2) + "\n", encoding="ascii")
    for path in [*folder.iterdir(), folder]:
        sync(path)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        whole = manifest.pop("sha256") == _manifest_checksum(manifest)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        whole = False
    if not whole:
        raise CheckpointError(f"{folder / MANIFEST} is missing, cut or altered")
    if manifest.get("format") != FORMAT:
        raise NewerFormat(
            f"{folder} has format {manifest.get('format')!r}, and this asyncrl reads format "
            f"{FORMAT}; upgrade it"
        )
    return manifest


def read_checkpoint(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)

    def checked(name: str) -> Path:
        path = folder / name
        if not _FILE_NAME.fullmatch(name) or _checksum(path) != manifest["files"][name]:
            raise CheckpointError(f"{path} is cut or altered: its checksum does not match")
        return path

    try:
        keys = manifest["keys"]
        weights = {key: safetensors.numpy.load_file(checked(keys[key]["file"])) for key in keys}
        versions = {key: int(keys[key]["version"]) for key in keys}
        state = decode(_read_frames(checked(_STATE)))
        return Checkpoint(
            weights, versions, state["store"], state["replays"], manifest["name"], folder
        )
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        RequestError,
        msgpack.UnpackException,
        safetensors.SafetensorError,
    ) as error:
        raise CheckpointError(f"cannot read {folder}: {error}") from None


def _write_frames(frames: Frames, path: Path) -> None:
    with path.open("wb") as file:
        file.write(msgpack.packb([len(frame) for frame in frames]))
        for frame in frames:
            for start in range(0, len(frame), _CHUNK_BYTES):
                file.write(msgpack.packb(frame[start : start + _CHUNK_BYTES]))


def _read_frames(path: Path) -> Frames:
    with path.open("rb") as file:
        values = msgpack.Unpacker(file, max_buffer_size=4 * _CHUNK_BYTES)
        sizes = values.unpack()
        if sum(map(abs, sizes)) > path.stat().st_size:
            raise ValueError("its frames are larger than the file")
        frames = [np.empty(size, np.uint8).data for size in sizes]
        for frame in frames:
            for start in range(0, len(frame), _CHUNK_BYTES):
                frame[start : start + _CHUNK_BYTES] = values.unpack()
    return list(frames)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
