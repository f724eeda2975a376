"""Process-wide settings that make JAX start and run faster. None of them changes a result."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

import jax

# glibc's mallopt options.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def prepare_runtime() -> None:
    """Call it before anything starts a thread, since a thread keeps the heap that it first gets."""
    _cache_compiles_on_disk()
    # Asking JAX for its backend would start its threads.
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    is_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_plugin
    if is_cpu and platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _cache_compiles_on_disk() -> None:
    """In JAX_COMPILATION_CACHE_DIR if that is set, else in the user's cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(root / "reef_jax" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _reuse_freed_memory() -> None:
    """XLA's CPU backend allocates its workspace on every call, and glibc returns large blocks to
    the system at once, so each call would fault in gigabytes of fresh pages.
    """
    libc = ctypes.CDLL(None)
    for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
        libc.mallopt(option, value)
