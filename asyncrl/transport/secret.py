"""The shared secret: where it comes from, and the CURVE keys that it stands for."""

import functools
import hashlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from asyncrl.errors import ConfigError
from asyncrl.files import decode_text

VARIABLE = "ASYNCRL_SECRET"
FILE_VARIABLE = "ASYNCRL_SECRET_FILE"
Secret: TypeAlias = str | os.PathLike[str] | None
"""The secret, or the path object of its file. None looks in the environment, and "" is none."""


@dataclass(frozen=True)
class Keys:
    """Two private Curve25519 keys."""

    server: bytes = field(repr=False)
    client: bytes = field(repr=False)


def new_secret() -> str:
    return secrets.token_hex(32)


def keys_for(secret: Secret) -> Keys | None:
    if secret is None:
        file = os.environ.get(FILE_VARIABLE)
        secret = os.environ.get(VARIABLE) or (Path(file) if file else "")
    if isinstance(secret, os.PathLike):
        secret = _read(Path(secret).expanduser())
    if not isinstance(secret, str):
        raise ConfigError(f"a secret is a string or a Path, not a {type(secret).__name__}")
    return _derive(secret.strip()) if secret.strip() else None


def _read(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes()).strip()
    except OSError as error:
        raise ConfigError(f"cannot read the secret in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = ""
    if not text:
        raise ConfigError(f"{path} holds no secret; write the output of `asyncrl secret` to it")
    return text


@functools.lru_cache(maxsize=8)
def _derive(secret: str) -> Keys:
    # A slow hash, because a recorded handshake lets anyone test guesses at their leisure.
    data = secret.encode(errors="surrogateescape")
    both = hashlib.pbkdf2_hmac("sha256", data, b"asyncrl", 50_000, 64)
    return Keys(both[:32], both[32:])
