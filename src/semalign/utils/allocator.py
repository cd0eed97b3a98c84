"""glibc's memory allocator, which a command tunes for training on a CPU.

glibc cannot report its settings, and setting one turns off its own adaptive thresholds for good. They cannot be
restored, so we change them only in a process that is ours, and never in a program that calls `semalign.train`.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's malloc.h
_may_tune = False


def allow_tuning() -> None:
    """Declare that this process runs one of our commands and nothing else."""
    global _may_tune
    _may_tune = True


def keep_freed_memory() -> None:
    """Without this, every large tensor is mapped, zeroed and unmapped again in each step."""
    if _may_tune and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
