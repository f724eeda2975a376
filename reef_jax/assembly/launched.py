"""Runs a command's work on the hosts that a launcher gave it. One host imports no JAX for that."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def on_launched_hosts(work: Callable[[], T]) -> T:
    with contextlib.ExitStack() as stack:
        if jax := sys.modules.get("jax"):  # Our arrays are on our own mesh, not on the caller's.
            stack.enter_context(jax.set_mesh(None))
            stack.enter_context(jax.enable_x64(False))
            stack.enter_context(jax.numpy_rank_promotion("allow"))
        if not os.environ.get("REEF_CLUSTER"):
            return work()
        from reef_jax.model.hosts.cluster import lead

        return lead(work)
