"""The KV cache, and the attention that writes to it and reads it only as far as it is used.

A prompt is stored once, however many slots read it. A server's cache has no pool: each slot holds a
whole conversation, which its next turn extends.

A prompt's readers' queries are gathered to it, which moves far less memory than gathering its keys
to each of them.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from reef_jax.model import cpu
from reef_jax.model.attention import (
    MASKED,
    NO_WINDOW,
    Attend,
    Keys,
    Queries,
    Stacked,
    Window,
    softmax_attention,
)
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.sharding import sharding_for, shards

BLOCK = 64  # Tokens read or moved at a time.
Pair = tuple[Array, Array]  # Keys and values.


class CacheShape(NamedTuple):
    """All that the compiled decode loop depends on, besides the model."""

    slots: int
    prefixes: int
    lanes: int  # Slots that can read one prefix at a time.
    prefix_tokens: int
    new_tokens: int
    alternatives: int = 0  # The most that a request may ask for.


class LayerCache(NamedTuple):
    prefix_keys: Float[Array, "prefixes kv_heads prefix_tokens size"]
    prefix_values: Float[Array, "prefixes kv_heads prefix_tokens size"]
    keys: Float[Array, "slots kv_heads new_tokens size"]
    values: Float[Array, "slots kv_heads new_tokens size"]


class PrefixMap(NamedTuple):
    """Which slot reads which prefix, looked up from either side."""

    prefix: Int[Array, "slots"]
    lane: Int[Array, "slots"]
    readers: Int[Array, "prefixes lanes"]
    prefix_lengths: Int[Array, "prefixes"]


Cache = list[LayerCache]  # Under `scan` it has one entry, whose arrays have a first axis of layers.


def cache_spec(settings: DecoderSettings, shape: CacheShape) -> Cache:
    """The cache's shapes, types and shardings."""

    model = settings.architecture
    stack = (model.layers,) * settings.scan

    def spec(rows: int, tokens: int) -> jax.ShapeDtypeStruct:
        size = (*stack, rows, model.kv_heads, tokens, model.head_size)
        dtype = cpu.cache_dtype(settings.platform, settings.dtype)
        return jax.ShapeDtypeStruct(size, dtype, sharding=_sharding(settings.mesh, size))

    shared, own = spec(shape.prefixes, shape.prefix_tokens), spec(shape.slots, shape.new_tokens)
    return [LayerCache._make([shared, shared, own, own])] * (1 if stack else model.layers)


def _sharding(mesh: Mesh, size: tuple[int, ...]) -> NamedSharding:
    return sharding_for(mesh, size, (None,) * (len(size) - 4) + ("batch", "heads", None, None))


def store_prefixes(
    cache: Cache, computed: list[tuple[Keys, Keys]], entries: Int[Array, "rows"]
) -> Cache:
    """An entry past the end of the pool marks a padding row, which is dropped."""

    def store(pool: Array, new: Keys) -> Array:
        by_head = new.swapaxes(-3, -2).astype(pool.dtype)
        return pool.at[..., entries, :, : new.shape[-3], :].set(by_head, mode="drop")

    return [
        layer._replace(
            prefix_keys=store(layer.prefix_keys, keys),
            prefix_values=store(layer.prefix_values, values),
        )
        for layer, (keys, values) in zip(cache, computed, strict=True)
    ]


def take_block(mesh: Mesh, cache: Cache, slot: Int[Array, ""], start: Int[Array, ""]) -> list[Pair]:
    """Apart from `put_block`: in one program with it, XLA would copy the whole cache."""

    def take(row: Array, is_here: Any, stored: Pair, _: None) -> tuple[Pair, Pair]:
        return stored, (_cut(stored[0], row, start), _cut(stored[1], row, start))

    return [at_slot(mesh, take, slot, (layer.keys, layer.values), None, -3)[1] for layer in cache]


def put_block(
    mesh: Mesh, cache: Cache, slot: Int[Array, ""], start: Int[Array, ""], block: list[Pair]
) -> Cache:
    def put(row: Array, is_here: Any, stored: Pair, new: Pair) -> tuple[Pair, None]:
        def write(old: Array, part: Array) -> Array:
            part = part if is_here is True else jnp.where(is_here, part, _cut(old, row, start))
            return jax.lax.dynamic_update_slice(old, part, _corner(old, row, start))

        return jax.tree.map(write, stored, new), None

    return [
        LayerCache(*layer[:2], *at_slot(mesh, put, slot, (layer.keys, layer.values), new, -3)[0])
        for layer, new in zip(cache, block, strict=True)
    ]


def _corner(stored: Array, row: Array, start: Array) -> tuple[Any, ...]:
    return (0,) * (stored.ndim - 4) + (row, 0, start, 0)


def _cut(stored: Array, row: Array, start: Array) -> Array:
    *stack, _, kv_heads, _, size = stored.shape
    return jax.lax.dynamic_slice(
        stored, _corner(stored, row, start), (*stack, 1, kv_heads, BLOCK, size)
    )


def at_slot(
    mesh: Mesh,
    work: Callable[..., tuple[Pair, Any]],
    slot: Array,
    stored: Pair,
    data: Any,
    heads_axis: int,
) -> tuple[Pair, Any]:
    """Calls `work(row, is_here, stored, data)` on every device, and keeps the owner's result.

    Left to itself, XLA would gather the whole cache in order to index it by a traced slot.
    """
    spec = _sharding(mesh, stored[0].shape).spec
    if not (rows := spec[-4]) or shards(mesh, "batch") == 1:
        return work(slot, True, stored, data)

    def local(stored: Pair, data: Any) -> tuple[Pair, Any]:
        owner, row = jnp.divmod(slot, stored[0].shape[-4])
        is_here = owner == jax.lax.axis_index(rows)
        stored, result = work(row, is_here, stored, data)
        return stored, jax.tree.map(lambda x: jax.lax.psum(jnp.where(is_here, x, 0), rows), result)

    rank = jax.tree.leaves([data, stored])[0].ndim
    specs = spec, PartitionSpec(*[None] * (rank + heads_axis), spec[-3])
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)(
        stored, data
    )


READ_WHOLE = 512  # Up to here, a loop costs more than it saves.
Part = tuple[Array, Array]  # Attention over some of the keys, and the log of their total weight.


def cached_attention(
    settings: DecoderSettings,
    prefix_map: PrefixMap | None,
    lengths: Int[Array, "width"],
    active: Bool[Array, "width"],
) -> Attend:
    """Attention for one new token in each of the first slots, which is written at `lengths`."""
    return jax.tree_util.Partial(_bound(_attend, settings), prefix_map, lengths, active)


@functools.cache
def _bound(attend: Callable[..., Any], settings: DecoderSettings) -> Callable[..., Any]:
    """Always the same object, or each trace would look new to the layer's own jit."""
    return functools.partial(attend, settings)


def _opened(entry: LayerCache | Stacked) -> tuple[LayerCache, tuple[Array, ...]]:
    """The arrays, and the start of every index into them."""
    return (entry.cache, (entry.layer,)) if isinstance(entry, Stacked) else (entry, ())


def _attend(
    settings: DecoderSettings,
    prefix_map: PrefixMap | None,
    lengths: Array,
    active: Array,
    queries: Queries,
    keys: Keys,
    values: Keys,
    entry: LayerCache | Stacked,
    window: Window,
) -> tuple[Queries, LayerCache]:
    cache, layer = _opened(entry)
    read, (kv_heads, capacity, size) = (
        functools.partial(_read, settings.platform, layer),
        cache.keys.shape[-3:],
    )
    # An idle slot may be full, or hold what a later request will use: its write is dropped.
    places = jnp.where(active, lengths, capacity)[:, None]
    cache = cache._replace(
        keys=_write(cache.keys, layer, jnp.arange(len(lengths)), places, keys),
        values=_write(cache.values, layer, jnp.arange(len(lengths)), places, values),
    )
    folded = queries.reshape(len(lengths), kv_heads, -1, size)
    ends = jnp.where(active, lengths + 1, 0)[:, None]
    output = read(folded, cache.keys, cache.values, 0, ends, window)
    if prefix_map is not None:
        left = None if window is None else window - ends  # Of each slot's window.
        output = _merge(output, _read_prefixes(read, folded, prefix_map, cache, left))
    return output[0].astype(queries.dtype).reshape(queries.shape), cache


def _read_prefixes(
    read: Callable[..., Part],
    folded: Array,
    prefix_map: PrefixMap,
    cache: LayerCache,
    left: Array | None,
) -> Part:
    prefixes, lanes = prefix_map.readers.shape
    _, kv_heads, shared, size = folded.shape
    window = None if left is None else jnp.repeat(left[prefix_map.readers, 0], shared, axis=1)
    by_prefix = folded[prefix_map.readers].swapaxes(1, 2).reshape(prefixes, kv_heads, -1, size)
    output, mass = (
        part.reshape(prefixes, kv_heads, lanes, -1, part.shape[-1])[
            prefix_map.prefix, :, prefix_map.lane
        ]
        for part in read(
            by_prefix,
            cache.prefix_keys,
            cache.prefix_values,
            0,
            prefix_map.prefix_lengths[:, None],
            window,
        )
    )
    return output, mass


def extending_attention(
    settings: DecoderSettings, slot: Int[Array, ""], positions: Int[Array, "time"]
) -> Attend:
    """Attention for the next tokens of one slot's prompt, which join what the slot holds."""
    return jax.tree_util.Partial(_bound(_extend, settings), slot, positions)


def _extend(
    settings: DecoderSettings,
    slot: Array,
    positions: Array,
    queries: Queries,
    keys: Keys,
    values: Keys,
    entry: LayerCache | Stacked,
    window: Window,
) -> tuple[Queries, LayerCache]:
    cache, layer = _opened(entry)

    def extend(
        row: Array, is_here: Any, stored: Pair, new: tuple[Array, ...]
    ) -> tuple[Pair, Array]:
        (kv_heads, capacity, size), queries = stored[0].shape[-3:], new[0]
        places = jnp.where(is_here, positions, capacity)[None]
        keys, values = (_write(stored[at], layer, row[None], places, new[at + 1]) for at in (0, 1))
        by_head = queries.reshape(1, len(positions), kv_heads, -1).swapaxes(1, 2)
        folded = by_head.reshape(1, kv_heads, -1, size)
        ends = jnp.repeat((positions + 1) * is_here, folded.shape[2] // len(positions))[None]
        output, _ = _read(settings.platform, layer, folded, keys, values, row, ends, window)
        unfolded = output.astype(queries.dtype).reshape(by_head.shape).swapaxes(1, 2)
        return (keys, values), unfolded.reshape(queries.shape)

    stored, output = at_slot(
        settings.mesh, extend, slot, (cache.keys, cache.values), (queries, keys, values), -2
    )
    return output, LayerCache(*cache[:2], *stored)


def _write(
    stored: Array,
    layer: tuple[Array, ...],
    rows: Int[Array, "rows"],
    places: Int[Array, "rows time"],
    new: Keys,
) -> Array:
    """Each head is indexed too. Given a slice of heads, a TPU would transpose the whole cache."""
    heads, new = jnp.arange(stored.shape[-3]), new.astype(stored.dtype)
    return stored.at[*layer, rows[:, None, None], heads, places[..., None]].set(new, mode="drop")


def _read(
    platform: str,
    layer: tuple[Array, ...],
    queries: Float[Array, "rows kv_heads queries size"],
    keys: Array,
    values: Array,
    first_row: int | Array,
    ends: Int[Array, "rows #queries"],
    window: Int[Array, "#rows #queries"] | None,
) -> Part:
    """Each query sees the `window` keys before its end. Of a long cache, only those are read."""
    begins = None if window is None else ends - window
    rows, kv_heads, _, size = queries.shape
    capacity = keys.shape[-2]
    block = cpu.read_block(platform, BLOCK, READ_WHOLE) if capacity > READ_WHOLE else capacity

    def read_block(index: int | Array) -> Part:
        # The last block of a cache may overlap the one before it.
        start = jnp.minimum(index * block, capacity - block)
        corner, extent = (*layer, first_row, 0, start, 0), (rows, kv_heads, block, size)
        places = start + jnp.arange(block)
        is_seen = (places >= index * block) & (places < ends[:, None, :, None])
        if begins is not None:
            is_seen &= places >= begins[:, None, :, None]
        parts = (
            jax.lax.dynamic_slice(stored, corner, (1,) * len(layer) + extent).reshape(extent)
            for stored in (keys, values)
        )
        return softmax_attention(queries.astype(keys.dtype), next(parts), next(parts), is_seen)

    if block == capacity:
        return read_block(0)
    nothing = jnp.zeros(queries.shape), jnp.full((*queries.shape[:-1], 1), MASKED)
    first = 0 if begins is None else jnp.where(ends > 0, begins, NO_WINDOW).min().clip(0) // block
    return jax.lax.fori_loop(
        first,
        -(-ends.max() // block),
        lambda index, so_far: _merge(so_far, read_block(index)),
        nothing,
    )


def _merge(one: Part, other: Part) -> Part:
    share = jax.nn.sigmoid(one[1] - other[1])
    return share * one[0] + (1 - share) * other[0], jnp.logaddexp(one[1], other[1])
