"""Keeps the allocator from handing each pass's activations back to the operating system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Where glibc's own adaptation of the two thresholds ends up in a process that uses large arrays.
_LARGEST_HEAP_BLOCK, _USUAL_SPARE = 2**25, 2**26
_SPARE = 2**30


@contextmanager
def recycling_memory() -> Iterator[None]:
    """Faulting the same pages in again on every pass can cost as much as the arithmetic."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    mallopt(_TRIM_THRESHOLD, _SPARE)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, _USUAL_SPARE)
