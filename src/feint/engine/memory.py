"""Keeps memory management out of the way of a run."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Where glibc's own adaptation of the two thresholds ends up in a process that uses large arrays.
_LARGEST_HEAP_BLOCK, _USUAL_SPARE = 2**25, 2**26
_SPARE = 2**30
_YOUNG_COLLECTIONS_PER_FULL = 1000
_GLIBC = platform.libc_ver()[0] == "glibc"


@contextmanager
def recycling_memory() -> Iterator[None]:
    with ExitStack() as undo:
        # With torch imported, each full collection takes a fifth of a second.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
        if _GLIBC:
            # Faulting the same pages in again on every pass can cost as much as the arithmetic.
            mallopt = ctypes.CDLL(None).mallopt
            undo.callback(mallopt, _TRIM_THRESHOLD, _USUAL_SPARE)
            mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
            mallopt(_TRIM_THRESHOLD, _SPARE)
        yield
