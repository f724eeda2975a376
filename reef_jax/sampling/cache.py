"""The KV cache: a pool of prompts, and slots that each point at one and hold their own reply.

A prompt is stored once, however many slots read it. Its readers' queries are gathered to it, which
moves far less memory than gathering its keys to each of them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from reef_jax.model.attention import Attend, Keys, Queries, softmax_attention
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.sharding import sharding_for


class CacheShape(NamedTuple):
    """All that the compiled decode loop depends on, besides the model."""

    slots: int
    prefixes: int
    seats: int  # Slots that can read one prefix at a time.
    prefix_tokens: int
    new_tokens: int


class LayerCache(NamedTuple):
    prefix_keys: Float[Array, "prefixes kv_heads prefix_tokens size"]
    prefix_values: Float[Array, "prefixes kv_heads prefix_tokens size"]
    keys: Float[Array, "slots kv_heads new_tokens size"]
    values: Float[Array, "slots kv_heads new_tokens size"]


class Seating(NamedTuple):
    """Which slot reads which prefix, looked up from either side."""

    prefix: Int[Array, "slots"]
    seat: Int[Array, "slots"]
    readers: Int[Array, "prefixes seats"]
    prefix_lengths: Int[Array, "prefixes"]


Cache = list[LayerCache]


def cache_spec(settings: DecoderSettings, shape: CacheShape) -> Cache:
    """The cache's shapes, types and shardings."""

    def spec(rows: int, tokens: int) -> jax.ShapeDtypeStruct:
        size = (rows, settings.architecture.kv_heads, tokens, settings.architecture.head_size)
        sharding = sharding_for(settings.mesh, size, ("batch", "heads", None, None))
        return jax.ShapeDtypeStruct(size, settings.dtype, sharding=sharding)

    shared, own = spec(shape.prefixes, shape.prefix_tokens), spec(shape.slots, shape.new_tokens)
    return [LayerCache._make([shared, shared, own, own])] * settings.architecture.layers


def store_prefixes(
    cache: Cache, computed: list[tuple[Keys, Keys]], entries: Int[Array, "rows"]
) -> Cache:
    """An entry past the end of the pool marks a padding row, which is dropped."""

    def store(pool: Array, new: Keys) -> Array:
        return pool.at[entries, :, : new.shape[1]].set(new.swapaxes(1, 2), mode="drop")

    return [
        layer._replace(
            prefix_keys=store(layer.prefix_keys, keys),
            prefix_values=store(layer.prefix_values, values),
        )
        for layer, (keys, values) in zip(cache, computed, strict=True)
    ]


def cached_attention(seating: Seating, lengths: Int[Array, "slots"]) -> Attend:
    """Attention for one new token per slot, which is written at `lengths`."""
    return jax.tree_util.Partial(_attend, seating, lengths)


def _attend(
    seating: Seating, lengths: Array, queries: Queries, keys: Keys, values: Keys, cache: LayerCache
) -> tuple[Queries, LayerCache]:
    slots, kv_heads, _, size = cache.keys.shape
    prefixes, seats = seating.readers.shape
    # A full slot idles until the chunk ends, and its write must not land on its last entry.
    cache = cache._replace(
        keys=cache.keys.at[jnp.arange(slots), :, lengths].set(keys[:, 0], mode="drop"),
        values=cache.values.at[jnp.arange(slots), :, lengths].set(values[:, 0], mode="drop"),
    )
    folded = queries.reshape(slots, kv_heads, -1, size)
    own, own_mass = softmax_attention(
        folded, cache.keys, cache.values, _first(lengths + 1, cache.keys)
    )
    seated = folded[seating.readers].swapaxes(1, 2).reshape(prefixes, kv_heads, -1, size)
    shared, shared_mass = (
        part.reshape(prefixes, kv_heads, seats, -1, part.shape[-1])[seating.prefix, :, seating.seat]
        for part in softmax_attention(
            seated,
            cache.prefix_keys,
            cache.prefix_values,
            _first(seating.prefix_lengths, cache.prefix_keys),
        )
    )
    own_share = jax.nn.sigmoid(own_mass - shared_mass)
    merged = own_share * own + (1 - own_share) * shared
    return merged.astype(queries.dtype).reshape(queries.shape), cache


def _first(lengths: Array, keys: Array) -> Array:
    return jnp.arange(keys.shape[2]) < lengths[:, None, None, None]
