"""The sampler's compiled programs, made once for each model and cache shape."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from reef_jax.model.hosts.calls import programs
from reef_jax.model.policy import Policy
from reef_jax.sampling import decode
from reef_jax.sampling.cache import (
    Cache,
    CacheShape,
    cache_spec,
    put_block,
    store_prefixes,
    take_block,
)


class Programs(NamedTuple):
    empty_cache: Callable[[], Cache]
    prefill: Callable[..., list]
    store_prefixes: Callable[..., Cache]
    extend: Callable[..., Cache]
    take_block: Callable[..., list]
    put_block: Callable[..., Cache]
    decode_chunk: Callable[..., tuple[Cache, decode.Chunk]]


@functools.cache
def _prefill_for(policy: Policy) -> Callable[..., list]:
    """It does not depend on the cache's shape."""
    return jax.jit(functools.partial(decode.prefill, policy))


@programs
def programs_for(policy: Policy, end_ids: tuple[int, ...], shape: CacheShape) -> Programs:
    spec = cache_spec(policy.settings, shape)
    placed = jax.tree.map(lambda leaf: leaf.sharding, spec)
    everywhere = NamedSharding(policy.settings.mesh, PartitionSpec())

    def empty_cache() -> Cache:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spec)

    return Programs(
        jax.jit(empty_cache, out_shardings=placed),
        _prefill_for(policy),
        jax.jit(store_prefixes, donate_argnums=0, out_shardings=placed),
        jax.jit(functools.partial(decode.extend, policy), donate_argnums=1, out_shardings=placed),
        jax.jit(functools.partial(take_block, policy.settings.mesh), out_shardings=everywhere),
        jax.jit(
            functools.partial(put_block, policy.settings.mesh),
            donate_argnums=0,
            out_shardings=placed,
        ),
        jax.jit(
            functools.partial(decode.decode_chunk, policy, end_ids, shape.alternatives),
            donate_argnums=1,
            out_shardings=(placed, everywhere),
        ),
    )
