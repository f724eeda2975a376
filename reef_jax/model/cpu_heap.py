"""Lets the CPU backend reuse its workspace, without letting the process grow.

XLA allocates its workspace on every call, and glibc returns large blocks to the system at once, so
each call would fault in gigabytes of fresh pages. Keeping freed blocks avoids that, but the heap
then fragments, and blocks that no longer fit anything pile up unless they are given back.
"""

import ctypes
from pathlib import Path
from typing import Any

import jax

# glibc's mallopt options.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
ALLOWED_GROWTH = 1.25


class CpuHeap:
    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None
        self._needed_pages: int | None = None

    def keep_freed_memory(self) -> None:
        self._libc = ctypes.CDLL(None)
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            self._libc.mallopt(option, value)

    def release_surplus(self, *, after: Any) -> None:
        """Call it with the result of each large computation. On accelerators it does nothing."""
        if self._libc is None:
            return
        jax.block_until_ready(after)
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        if self._needed_pages is None:
            self._needed_pages = resident
        elif resident > ALLOWED_GROWTH * self._needed_pages:
            self._libc.malloc_trim(0)
            self._needed_pages = None


cpu_heap = CpuHeap()
