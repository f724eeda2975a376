"""Joins the processes that a launcher started. Nothing is detected unless it asks for that."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from reef_jax.core import preemption
from reef_jax.core.errors import UserError
from reef_jax.model.hosts import calls
from reef_jax.model.hosts.replay import Follower, Leader
from reef_jax.model.runtime import prepare_runtime

T = TypeVar("T")

SILENCE_SECONDS = 60  # After this, JAX ends all processes, even if they are stuck in a collective.


def lead(work: Callable[[], T]) -> T:
    """Process 0 does the work. The others follow it, and return what it returns."""
    prepare_runtime()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
        jax.distributed.initialize(**_membership(), heartbeat_timeout_seconds=SILENCE_SECONDS)
    if jax.process_count() == 1:
        return work()
    result = failure = None
    calls.host = host = Follower() if jax.process_index() else Leader()
    try:
        if isinstance(host, Follower):
            with preemption.listening():
                return host.follow()
        return (result := work())
    except BaseException as error:
        failure = error
        raise
    finally:
        if isinstance(host, Leader):
            host.end(result, failure)
        calls.host = None


def _membership() -> dict[str, Any]:
    cluster = os.environ["REEF_CLUSTER"]
    if cluster == "auto":
        return {}
    count, own = (os.environ.get(name, "") for name in ("REEF_PROCESSES", "REEF_PROCESS"))
    if not (
        cluster.rpartition(":")[2].isdigit()
        and count.isdigit()
        and own.isdigit()
        and int(own) < int(count)
    ):
        raise UserError(
            f"REEF_CLUSTER={cluster} must be auto, or process 0's HOST:PORT, with the number of "
            "processes in REEF_PROCESSES and this one's, from 0, in REEF_PROCESS."
        )
    return {
        "coordinator_address": cluster,
        "coordinator_bind_address": cluster,  # Or it would listen on every interface.
        "num_processes": int(count),
        "process_id": int(own),
        "cluster_detection_method": "deactivate",
    }
