"""What this machine can do at best, measured on its first device, and how much it has used."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reef_jax.model.matmul import matmul_precision

TRIES = 5


class Limits(NamedTuple):
    """Of all devices together."""

    flops: float
    bytes_per_second: float

    def described(self) -> dict[str, float]:
        return {
            "matmul_limit_gflops": self.flops / 1e9,
            "bandwidth_limit_gb_per_s": self.bytes_per_second / 1e9,
        }


def measure_limits(dtype: Any) -> Limits:
    """The best of a few large matrix products, and of products with a matrix too large to cache."""
    is_cpu = jax.devices()[0].platform == "cpu"
    side = 1024 if is_cpu else 8192
    product = jax.jit(
        lambda left, right: jnp.matmul(left, right, precision=matmul_precision(dtype))
    )
    square, tall = jnp.ones((side, side), dtype), jnp.ones((1 << 17, side), dtype)
    return Limits(
        jax.device_count() * 2 * side**3 / _best_seconds(product, square, square),
        jax.device_count() * tall.nbytes / _best_seconds(product, tall, square[0]),
    )


def _best_seconds(program: Callable[..., jax.Array], *arguments: jax.Array) -> float:
    seconds = []
    for _ in range(1 + TRIES):
        started = time.perf_counter()
        program(*arguments).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def peak_memory() -> int:
    """Of the first accelerator, or of this process on a CPU."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
