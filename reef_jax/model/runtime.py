"""Process-wide settings that make JAX start and run faster. None of them changes a result."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from reef_jax.model.cpu import cpu_heap

# Calls a jitted function with its arguments. A server's hands the call to its one device thread.
Issue = Callable[..., Any]


def issue_here(program: Callable[..., Any], *arguments: Any) -> Any:
    return program(*arguments)


def prepare_runtime() -> None:
    """Call it before anything starts a thread, since a thread keeps the heap that it first gets."""
    _cache_compiles_on_disk()
    cpu_heap.keep_freed_memory()


def _cache_compiles_on_disk() -> None:
    """In JAX_COMPILATION_CACHE_DIR if that is set, else in the user's cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(root / "reef_jax" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
