"""The sampler's compiled programs, made once for each model and cache shape."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from reef_jax.model.policy import Policy, Weights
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


_prefill = jax.jit(decode.prefill, static_argnums=0)


@functools.cache
def programs_for(policy: Policy, end_ids: tuple[int, ...], shape: CacheShape) -> Programs:
    spec = cache_spec(policy.settings, shape)
    placed = jax.tree.map(lambda leaf: leaf.sharding, spec)
    everywhere = NamedSharding(policy.settings.mesh, PartitionSpec())

    def empty_cache() -> Cache:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spec)

    return Programs(
        jax.jit(empty_cache, out_shardings=placed),
        functools.partial(_prefill, policy),
        jax.jit(store_prefixes, donate_argnums=0, out_shardings=placed),
        jax.jit(functools.partial(decode.extend, policy), donate_argnums=1, out_shardings=placed),
        jax.jit(take_block, out_shardings=everywhere),
        jax.jit(put_block, donate_argnums=0, out_shardings=placed),
        jax.jit(
            functools.partial(decode.decode_chunk, policy, end_ids, shape.alternatives),
            donate_argnums=1,
            out_shardings=(placed, everywhere),
        ),
    )


def in_compute_type(policy: Policy, weights: Weights) -> Weights:
    """Narrows float32 master weights once, where the decode loop would do it for every token."""
    return {name: tensor.astype(policy.settings.dtype) for name, tensor in weights.items()}
