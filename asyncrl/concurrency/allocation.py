"""How memory and descriptors are handed out, in the processes that asyncrl owns."""

import contextlib
import ctypes
import gc
import platform
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_KEPT_BYTES = 1 << 30
_LARGEST_FROM_THE_HEAP = 32 << 20  # the most that glibc allows
_DESCRIPTORS = 65_536


def tune_process() -> None:
    collect_rarely()
    _keep_freed_memory()
    _allow_many_descriptors()


def collect_rarely() -> None:
    """Importing torch, and thousands of short-lived futures, set off collections for nothing."""
    gc.set_threshold(20_000, 20, 20)


def _keep_freed_memory() -> None:
    """Turn glibc's trimming off.

    It gives a batch's memory back to the kernel after each pass, and the next pass then takes a
    page fault for every 4 kB of it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)


def _allow_many_descriptors() -> None:
    """Each environment's process takes three, and a shell's usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):  # macOS allows fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
