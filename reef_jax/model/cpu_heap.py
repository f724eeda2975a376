"""Lets the CPU backend reuse its workspace, without letting the process grow.

XLA allocates its workspace on every call, and glibc returns large blocks to the system at once, so
each call would fault in gigabytes of fresh pages. Keeping freed blocks avoids that, but the heap
then fragments, and blocks that no longer fit anything pile up unless they are given back.
"""

import ctypes
from typing import Any

import jax

# glibc's mallopt options.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


class CpuHeap:
    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None

    def keep_freed_memory(self) -> None:
        self._libc = ctypes.CDLL(None)
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            self._libc.mallopt(option, value)

    def release_surplus(self, *, after: Any) -> None:
        """Call it before a series of large computations. On accelerators it does nothing."""
        if self._libc is not None:
            jax.block_until_ready(after)
            self._libc.malloc_trim(0)

    def wait_for(self, result: Any) -> None:
        """Or the next computation would take a second workspace while this one still runs."""
        if self._libc is not None:
            jax.block_until_ready(result)


cpu_heap = CpuHeap()
