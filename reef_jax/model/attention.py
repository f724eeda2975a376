"""Attention over rows that pack many sequences, which may share a prompt.

A token sees the earlier tokens of its own segment and all of its prefix segment. A row holds each
prompt once, directly followed by its replies. Masks come from these ids, never from token ids,
because the pad and end tokens may be equal. A sliding window is counted in positions, not in places
of the row.
"""

import contextvars
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from reef_jax.model.cpu import matmul_precision, query_key_products
from reef_jax.model.sharding import round_up, sharding_for

if TYPE_CHECKING:
    from reef_jax.model.decoder import DecoderSettings

Queries = Float[Array, "*batch queries heads size"]
Keys = Float[Array, "*batch keys kv_heads size"]
Window = Int[Array, ""] | None  # The most keys that a query sees. None in a model without any.
# (queries, keys, values, the layer's cache, its window) -> (output, the layer's new cache)
Attend = Callable[[Queries, Keys, Keys, Any, Window], tuple[Queries, Any]]
Kernel = Callable[[Queries, Keys, Keys, Array], Queries]  # The last is [*batch, queries, keys].

MASKED = -1e30  # Finite, so that a row that sees nothing gives no NaN.
NO_WINDOW = 1 << 30
LONG_SPAN, LONG_BLOCK = 1024, 256


class Layout(NamedTuple):
    positions: Int[Array, "*batch time"]
    segments: Int[Array, "*batch time"]  # From 1; 0 is padding.
    prefixes: Int[Array, "*batch time"]  # The segment that this one continues, or 0.


class Stacked(NamedTuple):
    """What attention gets for a cache under `scan`: that of all layers, and its own number."""

    cache: Any
    layer: Int[Array, ""]


def visible(query: Layout, key: Layout) -> Bool[Array, "*batch queries keys"]:
    query = Layout(*(ids[..., :, None] for ids in query))
    key = Layout(*(ids[..., None, :] for ids in key))
    own = (key.segments == query.segments) & (key.positions <= query.positions)
    return (own | (key.segments == query.prefixes)) & (key.segments > 0)


class Mask(NamedTuple):
    """What all layers share. Each applies its own window."""

    is_visible: Bool[Array, "*batch queries keys"]
    query_positions: Int[Array, "*batch queries"]
    key_positions: Int[Array, "*batch keys"]

    def within(self, window: Window) -> Bool[Array, "*batch queries keys"]:
        if window is None:
            return self.is_visible
        distance = self.query_positions[..., :, None] - self.key_positions[..., None, :]
        return self.is_visible & (distance < window)


def softmax_attention(
    queries: Float[Array, "*batch kv_heads queries size"],
    keys: Float[Array, "*batch kv_heads keys size"],
    values: Float[Array, "*batch kv_heads keys size"],
    mask: Bool[Array, "*batch 1 #queries keys"],
) -> tuple[Float[Array, "*batch kv_heads queries size"], Float[Array, "*batch kv_heads queries 1"]]:
    """The output in float32, and the log of the softmax's total, which lets two parts be merged."""
    precision = matmul_precision(queries.dtype)
    exact = {"precision": precision, "preferred_element_type": jnp.float32}
    scores = query_key_products(queries, keys) / math.sqrt(keys.shape[-1])
    scores = jnp.where(mask, scores, MASKED)
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    output = jnp.einsum("...qk,...kd->...qd", weights.astype(values.dtype), values, **exact)
    return output / total, peak + jnp.log(total)


def packed_attention(layout: Layout, span: int, kernel: Kernel | None = None) -> Attend:
    """Attention for rows in which no prompt plus reply is longer than `span`.

    A long row is cut into blocks. Whatever a block's tokens see before the block, its first token
    sees too, so each block needs at most `span` earlier keys and the cost is linear in the row.
    The returned cache is the layer's keys and values.
    """
    length, attend = layout.positions.shape[1], jax.tree_util.Partial(kernel or _grouped_attention)
    if kernel is None and span > LONG_SPAN:
        return jax.tree_util.Partial(_attend_in_turn(span, math.gcd(length, LONG_BLOCK)), layout)
    block = math.gcd(length, 1 << max(6, span.bit_length() - 3))
    if span + block >= length:
        mask = Mask(visible(layout, layout), layout.positions, layout.positions)
        return jax.tree_util.Partial(_attend_whole, attend, mask)
    own = jnp.arange(length).reshape(-1, block)
    return jax.tree_util.Partial(_attend_in_blocks, attend, *_keys_for(layout, span, own))


def _keys_for(
    layout: Layout, span: int, own: Int[Array, "blocks block"]
) -> tuple[Int[Array, "rows blocks keys"], Mask]:
    """The places of the keys that each block needs, and which of them each of its tokens sees."""
    rows, length = layout.positions.shape
    blocks = Layout(*(jnp.asarray(ids)[:, own] for ids in layout))
    seen_before = visible(Layout(*(ids[..., 0] for ids in blocks)), layout)
    seen_before &= jnp.arange(length) < own[:, :1]
    earlier = jnp.argsort(~seen_before, axis=-1, stable=True)[..., :span]
    is_used = jnp.take_along_axis(seen_before, earlier, axis=-1)
    is_used = jnp.pad(is_used, ((0, 0), (0, 0), (0, own.shape[1])), constant_values=True)
    index = jnp.concatenate([earlier, jnp.broadcast_to(own, (rows, *own.shape))], axis=-1)
    keys = Layout(*(_take(ids, index) for ids in layout))
    return index, Mask(
        visible(blocks, keys) & is_used[:, :, None], blocks.positions, keys.positions
    )


@functools.cache  # Or each trace would look new to the layer's own jit.
def _attend_in_turn(span: int, block: int) -> Callable[..., tuple[Queries, tuple[Keys, Keys]]]:
    """Only one block's scores exist at a time, so memory is linear in the span too."""

    def attend(
        layout: Layout, queries: Queries, keys: Keys, values: Keys, _: None, window: Window
    ) -> tuple:
        @jax.checkpoint
        def one(start: Array) -> Queries:
            part = jax.lax.dynamic_slice_in_dim(queries, start, block, axis=1)
            needed = _keys_for(layout, span, start + jnp.arange(block)[None])
            return _attend_in_blocks(_grouped_attention, *needed, part, keys, values, None, window)[
                0
            ]

        blocks = jax.lax.map(one, jnp.arange(0, queries.shape[1], block))
        return blocks.swapaxes(0, 1).reshape(queries.shape), (keys, values)

    return attend


def _attend_whole(
    kernel: Kernel, mask: Mask, queries: Queries, keys: Keys, values: Keys, _: None, window: Window
) -> tuple[Queries, tuple[Keys, Keys]]:
    return kernel(queries, keys, values, mask.within(window)), (keys, values)


def _attend_in_blocks(
    kernel: Kernel,
    index: Array,
    mask: Mask,
    queries: Queries,
    keys: Keys,
    values: Keys,
    _: None,
    window: Window,
) -> tuple[Queries, tuple[Keys, Keys]]:
    blocked = queries.reshape(*mask.query_positions.shape, *queries.shape[2:])
    output = kernel(blocked, _take(keys, index), _take(values, index), mask.within(window))
    return output.reshape(queries.shape), (keys, values)


def _grouped_attention(queries: Queries, keys: Keys, values: Keys, mask: Array) -> Queries:
    """Folds the query heads that share a key-value head into the query axis: one larger matmul."""
    *batch, count, heads, size = queries.shape
    kv_heads = keys.shape[-2]
    folded = queries.reshape(*batch, count, kv_heads, -1).swapaxes(-2, -3)
    output, _ = softmax_attention(
        folded.reshape(*batch, kv_heads, -1, size),
        keys.swapaxes(-2, -3),
        values.swapaxes(-2, -3),
        jnp.repeat(mask, heads // kv_heads, axis=-2)[..., None, :, :],
    )
    unfolded = output.astype(queries.dtype).reshape(*batch, kv_heads, count, -1)
    return unfolded.swapaxes(-2, -3).reshape(queries.shape)


def _take(rows: Array, index: Array) -> Array:
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, index)


SPLASH_BLOCKS = (512, 256, 128)
SIBLING_PENALTY = -(2.0**14)  # Exact in bfloat16, and far below any score.


def row_attention(settings: "DecoderSettings", layout: Layout, span: int) -> Attend:
    """Splash on a TPU, cuDNN on a GPU, or XLA's, which is the reference."""
    if settings.attention == "splash":
        attend = _splash_for(
            settings.mesh, settings.platform != "tpu", settings.architecture.window
        )
        return jax.tree_util.Partial(attend, layout)
    return packed_attention(
        layout, span, _cudnn_for(settings.mesh) if settings.attention == "cudnn" else None
    )


def _on_each_device(
    mesh: Mesh, kernel: Callable[..., Array], *inputs: Array, others: tuple
) -> Array:
    """The compiler cannot split a kernel, so each device runs it on its own rows and heads."""
    axes = ("batch", *[None] * (inputs[0].ndim - 3), "heads", None)
    heads = sharding_for(mesh, inputs[1].shape, axes).spec
    rows = jax.sharding.PartitionSpec(heads[0])
    specs = (heads,) * len(inputs) + (rows,) * len(others)
    return jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)(
        *inputs, *others
    )


@functools.cache
def _splash_for(mesh: Mesh, interpret: bool, size: int) -> Callable[..., tuple]:
    """Its window of `size` counts places, so no longer a block of a row may share its prompt."""

    def attend(
        layout: Layout, queries: Queries, keys: Keys, values: Keys, _: None, window: Window
    ) -> tuple:
        def within(size: int) -> Queries:
            kernel = functools.partial(_splash, interpret, size)
            ids = layout.segments, layout.prefixes
            return _on_each_device(mesh, kernel, queries, keys, values, others=ids)

        if window is None or size >= queries.shape[1]:
            return within(0), (keys, values)
        output = jax.lax.cond(window == size, lambda: within(size), lambda: within(0))
        return output, (keys, values)

    return attend


def _splash(
    interpret: bool,
    window: int,
    queries: Queries,
    keys: Keys,
    values: Keys,
    segments: Array,
    prefixes: Array,
) -> Queries:
    """Splash knows causality and one id, which here names a prompt together with its replies.

    Replies are kept from each other by extra features, which multiply to exactly 0 for equal
    segment ids and to a penalty for each bit that differs. So no mask is ever held in memory.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = queries.shape
    bits = (segments[..., None] >> jnp.arange(round_up((2 * length).bit_length(), 4))) & 1
    is_reply = prefixes > 0
    asking = jnp.concatenate([bits, 1 - bits], axis=-1)
    refusing = (1 - asking) * is_reply[..., None] * SIBLING_PENALTY
    padded = round_up(length, SPLASH_BLOCKS[-1])

    def by_head(x: Array, extra: Array | None = None) -> Array:
        if extra is not None:
            wide = jnp.broadcast_to(extra[:, :, None], (*x.shape[:3], extra.shape[-1]))
            x = jnp.concatenate([x, wide.astype(x.dtype)], axis=-1)
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, padded - length), (0, 0)))

    block = next(block for block in SPLASH_BLOCKS if padded % block == 0)
    square = padded, padded
    mask = splash.LocalMask(square, (window - 1, 0), 0) if window else splash.CausalMask(square)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=interpret,
    )
    family = jnp.pad(jnp.where(is_reply, prefixes, segments), ((0, 0), (0, padded - length)))
    inputs = by_head(queries * size**-0.5, asking), by_head(keys, refusing), by_head(values)
    return jax.vmap(kernel)(*inputs, splash.SegmentIds(family, family))[:, :, :length].swapaxes(
        1, 2
    )


_is_mask = contextvars.ContextVar("is_mask", default=False)


@functools.cache
def _cudnn_for(mesh: Mesh) -> Kernel:
    _drop_the_masks_gradient()
    return lambda *inputs: _on_each_device(mesh, _cudnn, *inputs[:3], others=inputs[3:])


def _drop_the_masks_gradient() -> None:
    """JAX passes a mask as a bias, whose gradient it has cuDNN compute: 2 GiB at 32k tokens.

    It has no setting for that. Any other bias, such as a user's own, keeps its gradient.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    if is_needed := getattr(cudnn, "should_export_dbias", None):
        vars(cudnn)["should_export_dbias"] = lambda *given: not _is_mask.get() and is_needed(*given)


def _cudnn(queries: Queries, keys: Keys, values: Keys, mask: Array) -> Queries:
    mask |= ~mask.any(axis=-1, keepdims=True)  # Padding sees nothing, which could give NaN.
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (queries, keys, values))
    mask = mask.reshape(-1, 1, *mask.shape[-2:])
    before = _is_mask.set(True)
    try:
        output = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")
    finally:
        _is_mask.reset(before)
    return output.reshape(queries.shape)
