"""Keeps compiled programs on disk, so that only a config's first run pays for them."""

import os
from pathlib import Path

import jax


def enable_compile_cache() -> None:
    """Uses JAX_COMPILATION_CACHE_DIR if it is set, else the user's cache folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(root / "reef_jax" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
