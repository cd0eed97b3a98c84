"""Tuning of glibc's memory allocator, which speeds up training on a CPU.

glibc cannot report its settings, and changing one turns off its adaptive thresholds for good. Since they cannot be
restored, they are changed only in the process of a `semalign` command, never in a program that calls `semalign.train`.
"""

import ctypes
import platform

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_may_tune = False


def allow_tuning() -> None:
    """Declare that this process runs a `semalign` command and nothing else, so its allocator may be tuned."""
    global _may_tune
    _may_tune = True


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse. This does nothing unless `allow_tuning` has been called.

    By default, every large tensor is mapped, zeroed and unmapped again in each training step.
    """
    if _may_tune and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
