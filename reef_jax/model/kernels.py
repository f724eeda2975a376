"""Flash attention for packed rows: Splash on a TPU and cuDNN on a GPU. XLA's is the reference."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from reef_jax.core.buckets import round_up
from reef_jax.model.attention import Attend, Kernel, Keys, Layout, Queries, packed_attention
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.sharding import sharding_for

SPLASH_BLOCKS = (512, 256, 128)
SIBLING_PENALTY = -(2.0**14)  # Exact in bfloat16, and far below any score.


def row_attention(settings: DecoderSettings, layout: Layout, span: int) -> Attend:
    if settings.attention == "splash":
        return jax.tree_util.Partial(_splash_for(settings.mesh, settings.platform != "tpu"), layout)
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
def _splash_for(mesh: Mesh, interpret: bool) -> Callable[..., tuple[Queries, tuple[Keys, Keys]]]:
    def attend(layout: Layout, queries: Queries, keys: Keys, values: Keys, _: None) -> tuple:
        kernel, ids = functools.partial(_splash, interpret), (layout.segments, layout.prefixes)
        return _on_each_device(mesh, kernel, queries, keys, values, others=ids), (keys, values)

    return attend


def _splash(
    interpret: bool, queries: Queries, keys: Keys, values: Keys, segments: Array, prefixes: Array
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
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        interpret=interpret,
    )
    family = jnp.pad(jnp.where(is_reply, prefixes, segments), ((0, 0), (0, padded - length)))
    inputs = by_head(queries * size**-0.5, asking), by_head(keys, refusing), by_head(values)
    return jax.vmap(kernel)(*inputs, splash.SegmentIds(family, family))[:, :, :length].swapaxes(
        1, 2
    )


@functools.cache
def _cudnn_for(mesh: Mesh) -> Kernel:
    return lambda *inputs: _on_each_device(mesh, _cudnn, *inputs[:3], others=inputs[3:])


def _cudnn(queries: Queries, keys: Keys, values: Keys, mask: Array) -> Queries:
    mask |= ~mask.any(axis=-1, keepdims=True)  # Padding sees nothing, which could give NaN.
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (queries, keys, values))
    mask = mask.reshape(-1, 1, *mask.shape[-2:])
    return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn").reshape(
        queries.shape
    )
