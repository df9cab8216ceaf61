"""Choosing a device, and finding out at once whether torch can use it.

torch counts a card as available even if this build has no kernels for it, or another process has
all of its memory. So each device runs one small kernel before it is chosen.
"""

import contextlib
import functools
from typing import Any

import torch

from asyncrl.errors import ConfigError
from asyncrl.log import log

_CHOICES = "auto, cpu, cuda, cuda:N or mps"


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device, which must work. "auto" is the first CUDA card that does, or CPU."""
    if name == "auto":
        return _first_that_works(_current_card())
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"unknown device {name!r}; use {_CHOICES}") from None
    if device.type == "cpu":
        return device
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", _current_card())
        if device.index >= (count := torch.cuda.device_count()):
            cause = f"torch sees {count} CUDA devices" if count else _why_no_cards()
            raise ConfigError(f"no device {str(name)!r}: {cause}; use auto")
    try:
        _try_out(device)
    except Exception as error:
        raise ConfigError(f"cannot use the device {str(name)!r}: {headline(error)}") from None
    return device


def use_device(name: str) -> torch.device:
    """Pick a device for this thread's own work, so that none of it goes to GPU 0 instead."""
    device = pick_device(name)
    if is_cuda(device):
        torch.cuda.set_device(device)
    return device


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Select the card for this thread. Otherwise torch opens a context of about 500 MB on GPU 0."""
    return torch.cuda.device(device) if is_cuda(device) else contextlib.nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Whether the card has native bfloat16. Those before Ampere emulate it, slower than float32."""
    with made_current(device):
        return is_cuda(device) and torch.cuda.is_bf16_supported(including_emulation=False)


def headline(error: BaseException) -> str:
    """The first sentence of one of torch's errors, some of which run to pages."""
    line = str(error).strip().partition("\n")[0]
    return line.partition(". ")[0] or type(error).__name__


def _current_card() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


@functools.cache
def _first_that_works(preferred: int) -> torch.device:
    cards = sorted(range(torch.cuda.device_count()), key=lambda index: index != preferred)
    for index in cards:
        device = torch.device("cuda", index)
        try:
            _try_out(device)
        except Exception as error:
            log.warning("passing over a card", device=str(device), cause=headline(error))
        else:
            log.info("chose a device", device=str(device), card=torch.cuda.get_device_name(index))
            return device
    log.info("chose a device", device="cpu", cause="no card works" if cards else _why_no_cards())
    return torch.device("cpu")


def _why_no_cards() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return "torch sees no CUDA device (check nvidia-smi and CUDA_VISIBLE_DEVICES)"


@functools.cache
def _try_out(device: torch.device) -> None:
    """Run a small kernel. It raises torch's own error, which differs with the cause."""
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise RuntimeError("it needs Apple silicon, and a torch built for macOS")
    with made_current(device):
        torch.ones(1, device=device).sum().item()
