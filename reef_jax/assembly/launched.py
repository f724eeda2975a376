"""Runs a command's work on the hosts that a launcher gave it. One host imports no JAX for that."""

import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def on_launched_hosts(work: Callable[[], T]) -> T:
    if not os.environ.get("REEF_CLUSTER"):
        return work()
    from reef_jax.model.hosts.cluster import lead

    return lead(work)
