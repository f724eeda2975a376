"""The KV cache: a pool of prompts, and slots that each point at one and hold their own reply.

A prompt is stored once, however many slots read it. Its readers' queries are gathered to it, which
moves far less memory than gathering its keys to each of them. A server's cache has no pool: each
slot holds a whole conversation, which its next turn extends.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reef_jax.model.attention import MASKED, Attend, Keys, Queries, softmax_attention
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.sharding import sharding_for

BLOCK = 64  # Tokens read or moved at a time.
READ_WHOLE = 512  # Up to here, a loop costs more than it saves.
Part = tuple[Array, Array]  # Attention over some of the keys, and the log of their total weight.


class CacheShape(NamedTuple):
    """All that the compiled decode loop depends on, besides the model."""

    slots: int
    prefixes: int
    seats: int  # Slots that can read one prefix at a time.
    prefix_tokens: int
    new_tokens: int
    alternatives: int = 0  # The most that a request may ask for.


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


def take_block(
    cache: Cache, slot: Int[Array, ""], start: Int[Array, ""]
) -> list[tuple[Array, Array]]:
    """Apart from `put_block`: in one program with it, XLA would copy the whole cache."""
    _, kv_heads, _, size = cache[0].keys.shape
    corner, extent = (slot, 0, start, 0), (1, kv_heads, BLOCK, size)
    cut = functools.partial(jax.lax.dynamic_slice, start_indices=corner, slice_sizes=extent)
    return [(cut(layer.keys), cut(layer.values)) for layer in cache]


def put_block(
    cache: Cache, slot: Int[Array, ""], start: Int[Array, ""], block: list[tuple[Array, Array]]
) -> Cache:
    put = functools.partial(jax.lax.dynamic_update_slice, start_indices=(slot, 0, start, 0))
    return [
        layer._replace(keys=put(layer.keys, keys), values=put(layer.values, values))
        for layer, (keys, values) in zip(cache, block, strict=True)
    ]


def cached_attention(
    seating: Seating | None, lengths: Int[Array, "width"], active: Bool[Array, "width"]
) -> Attend:
    """Attention for one new token in each of the first slots, which is written at `lengths`."""
    return jax.tree_util.Partial(_attend, seating, lengths, active)


def _attend(
    seating: Seating | None,
    lengths: Array,
    active: Array,
    queries: Queries,
    keys: Keys,
    values: Keys,
    cache: LayerCache,
) -> tuple[Queries, LayerCache]:
    _, kv_heads, capacity, size = cache.keys.shape
    # An idle slot may be full, or hold what a later request will use: its write is dropped.
    slots, places = jnp.arange(len(lengths)), jnp.where(active, lengths, capacity)
    cache = cache._replace(
        keys=cache.keys.at[slots, :, places].set(keys[:, 0], mode="drop"),
        values=cache.values.at[slots, :, places].set(values[:, 0], mode="drop"),
    )
    folded = queries.reshape(len(slots), kv_heads, -1, size)
    output = _read(folded, cache.keys, cache.values, 0, jnp.where(active, lengths + 1, 0)[:, None])
    if seating is not None:
        output = _merge(output, _read_prefixes(folded, seating, cache))
    return output[0].astype(queries.dtype).reshape(queries.shape), cache


def _read_prefixes(folded: Array, seating: Seating, cache: LayerCache) -> Part:
    prefixes, seats = seating.readers.shape
    _, kv_heads, _, size = folded.shape
    seated = folded[seating.readers].swapaxes(1, 2).reshape(prefixes, kv_heads, -1, size)
    output, mass = (
        part.reshape(prefixes, kv_heads, seats, -1, part.shape[-1])[seating.prefix, :, seating.seat]
        for part in _read(
            seated, cache.prefix_keys, cache.prefix_values, 0, seating.prefix_lengths[:, None]
        )
    )
    return output, mass


def extending_attention(slot: Int[Array, ""], positions: Int[Array, "time"]) -> Attend:
    """Attention for the next tokens of one slot's prompt, which join what the slot holds."""
    return jax.tree_util.Partial(_extend, slot, positions)


def _extend(
    slot: Array, positions: Array, queries: Queries, keys: Keys, values: Keys, cache: LayerCache
) -> tuple[Queries, LayerCache]:
    _, kv_heads, _, size = cache.keys.shape
    cache = cache._replace(
        keys=cache.keys.at[slot, :, positions].set(keys[0], mode="drop"),
        values=cache.values.at[slot, :, positions].set(values[0], mode="drop"),
    )
    by_head = queries.reshape(1, len(positions), kv_heads, -1).swapaxes(1, 2)
    folded = by_head.reshape(1, kv_heads, -1, size)
    ends = jnp.repeat(positions + 1, folded.shape[2] // len(positions))[None]
    output, _ = _read(folded, cache.keys, cache.values, slot, ends)
    unfolded = output.astype(queries.dtype).reshape(by_head.shape).swapaxes(1, 2)
    return unfolded.reshape(queries.shape), cache


def _read(
    queries: Float[Array, "rows kv_heads queries size"],
    keys: Array,
    values: Array,
    first_row: int | Array,
    ends: Int[Array, "rows #queries"],
) -> Part:
    """Each query sees its row's keys up to its end. A long cache is read only as far as is used."""
    rows, kv_heads, _, size = queries.shape
    capacity = keys.shape[2]
    # A turn of the loop costs an accelerator far more than a CPU, next to the reading.
    block = BLOCK if jax.default_backend() == "cpu" else READ_WHOLE
    block = block if capacity > READ_WHOLE else capacity

    def read_block(index: int | Array) -> Part:
        # The last block of a cache may overlap the one before it.
        start = jnp.minimum(index * block, capacity - block)
        corner, extent = (first_row, 0, start, 0), (rows, kv_heads, block, size)
        places = start + jnp.arange(block)
        is_seen = (places >= index * block) & (places < ends[:, None, :, None])
        parts = (jax.lax.dynamic_slice(stored, corner, extent) for stored in (keys, values))
        return softmax_attention(queries, next(parts), next(parts), is_seen)

    if block == capacity:
        return read_block(0)
    nothing = jnp.zeros(queries.shape), jnp.full((*queries.shape[:-1], 1), MASKED)
    return jax.lax.fori_loop(
        0, -(-ends.max() // block), lambda index, so_far: _merge(so_far, read_block(index)), nothing
    )


def _merge(one: Part, other: Part) -> Part:
    share = jax.nn.sigmoid(one[1] - other[1])
    return share * one[0] + (1 - share) * other[0], jnp.logaddexp(one[1], other[1])
