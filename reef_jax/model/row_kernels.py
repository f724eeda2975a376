"""Attention over packed rows by an accelerator's kernel: Splash on a TPU, and cuDNN on a GPU.

Neither kernel knows of prompts that several replies share, so each is given the row in a form that
it does know. `attention.packed_attention` is the reference for both.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from reef_jax.model.attention import Attend, Keys, Layout, Queries, Window, packed_attention
from reef_jax.model.sharding import round_up, sharding_for

if TYPE_CHECKING:
    from reef_jax.model.decoder import DecoderSettings

# (the window or 0, queries, keys, values, what describes the rows) -> the output
Kernel = Callable[[int, Queries, Keys, Keys, Any], Queries]

ATTENTION = "attention"  # In `model.remat_keeps`, it names what a kernel's backward pass reads.
SPLASH_BLOCKS = (512, 256, 128)
SIBLING_PENALTY = -(2.0**14)  # Exact in bfloat16, and far below any score.
CUDNN_BLOCK = 128


def row_attention(
    settings: "DecoderSettings", layout: Layout, span: int, sequences: tuple[int, ...] = ()
) -> Attend:
    """The attention that the settings choose. `span` and `sequences` are the batch's own."""
    mesh = settings.mesh
    window = settings.architecture.window
    if settings.attention == "splash":
        kernel = _splash_on_a_tpu if settings.platform == "tpu" else _splash_interpreted
        return jax.tree_util.Partial(_attend_by(kernel, mesh, window), layout)
    if settings.attention == "cudnn":
        locate = functools.partial(_locate_sequences, sequence_widths(span), sequences)
        return jax.tree_util.Partial(_attend_by(_cudnn, mesh, window), jax.vmap(locate)(layout))
    return packed_attention(layout, span)


@functools.cache  # Cached, since a new function would make the layer compile again.
def _attend_by(kernel: Kernel, mesh: Mesh, window_size: int) -> Callable[..., tuple]:
    """A layer's window is data, and a kernel's is fixed. So the layer chooses between two."""

    def attend(
        rows: Any, queries: Queries, keys: Keys, values: Keys, _: None, window: Window
    ) -> tuple:
        def within(size: int) -> Queries:
            # The compiler cannot split a kernel, so each device runs it on its own rows and heads.
            heads = sharding_for(mesh, keys.shape, ("batch", None, "heads", None)).spec
            on_each_device = jax.shard_map(
                functools.partial(kernel, size),
                mesh=mesh,
                in_specs=(heads, heads, heads, PartitionSpec(heads[0])),
                out_specs=heads,
                check_vma=False,
            )
            return on_each_device(queries, keys, values, rows)

        if window is None or window_size >= queries.shape[1]:
            return within(0), (keys, values)
        output = jax.lax.cond(window == window_size, lambda: within(window_size), lambda: within(0))
        return output, (keys, values)

    return attend


def _splash(
    interpret: bool, window: int, queries: Queries, keys: Keys, values: Keys, layout: Layout
) -> Queries:
    """Splash attention, which knows causality and one id: here, that of a prompt with its replies.

    Replies are kept from each other by extra features, which multiply to exactly 0 for equal
    segment ids and to a penalty for each bit that differs. So no mask is ever held in memory. The
    window counts places, so a prompt with its replies must fit in it, or else be one sequence.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, segments, prefixes = layout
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
        residual_checkpoint_name=ATTENTION,
        interpret=interpret,
    )
    family = jnp.pad(jnp.where(is_reply, prefixes, segments), ((0, 0), (0, padded - length)))
    inputs = by_head(queries * size**-0.5, asking), by_head(keys, refusing), by_head(values)
    output = jax.vmap(kernel)(*inputs, splash.SegmentIds(family, family))
    return output[:, :, :length].swapaxes(1, 2)


_splash_on_a_tpu = functools.partial(_splash, False)
_splash_interpreted = functools.partial(_splash, True)


def sequence_widths(span: int) -> list[int]:
    """The lengths to which a row's sequences are padded for cuDNN, the longest first.

    A sequence is a prompt followed by one reply. Padding costs cuDNN no arithmetic, but it does
    cost memory, so short sequences are kept apart from long ones.
    """
    widths = {round_up(-(-span // divisor), CUDNN_BLOCK) for divisor in (1, 4, 16)}
    return sorted(widths, reverse=True)


class Sequences(NamedTuple):
    """Where a row's sequences of one width lie in it. A place past the row's end is padding."""

    lengths: Int[Array, "*rows sequences"]
    key_places: Int[Array, "*rows sequences width"]
    query_places: Int[Array, "*rows sequences width"]  # A prompt's are in its first sequence only.


def _locate_sequences(widths: list[int], counts: tuple[int, ...], row: Layout) -> list[Sequences]:
    """`counts` are running totals: the `counts[0]` longest sequences take the first width."""
    end = len(row.segments)
    is_last = (row.prefixes > 0) & (row.segments != jnp.append(row.segments[1:], 0))
    lengths, last = jax.lax.top_k(jnp.where(is_last, row.positions + 1, 0), counts[-1])
    # Segment ids rise along a row, so a segment starts after all tokens with a lower id.
    reply_start, prompt_start = (
        jnp.sum((row.segments > 0) & (row.segments < ids[last, None]), axis=1, keepdims=True)
        for ids in (row.segments, row.prefixes)
    )
    prompt_length = row.positions[reply_start]
    is_first_reply = reply_start == prompt_start + prompt_length
    found = []
    for width, start, stop in zip(widths, (0, *counts), counts, strict=False):
        position = jnp.arange(width)
        is_prompt = position < prompt_length
        places = position + jnp.where(is_prompt, prompt_start, reply_start - prompt_length)
        key_places = jnp.where(position < lengths[:, None], places, end)
        query_places = jnp.where(is_prompt & ~is_first_reply, end, key_places)
        if stop > start:
            own = (each[start:stop] for each in (lengths, key_places, query_places))
            found.append(Sequences._make(own))
    return found


def _cudnn(
    window: int, queries: Queries, keys: Keys, values: Keys, located: list[Sequences]
) -> Queries:
    """cuDNN's causal attention, on each reply with a copy of its prompt in front.

    It skips the blocks above the diagonal and those past a sequence's end, and leaves the output
    and the gradients of padding undefined. Those are dropped on the way back to the row.
    """
    row = jnp.arange(len(queries))[:, None, None]

    def gathered(x: Array, places: Array, *, is_unique: bool = False) -> Array:
        taken = x.at[row, places].get(mode="fill", fill_value=0, unique_indices=is_unique)
        return taken.reshape(-1, *taken.shape[2:])

    output = jnp.zeros_like(queries)
    for lengths, key_places, query_places in located:
        lengths = jnp.maximum(lengths, 1).ravel()  # A sequence that sees nothing could give NaN.
        mixed = jax.nn.dot_product_attention(
            gathered(queries, query_places, is_unique=True),
            gathered(keys, key_places),
            gathered(values, key_places),
            is_causal=True,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn",
        )
        by_row = mixed.reshape(*query_places.shape, *mixed.shape[2:])
        output = output.at[row, query_places].set(by_row, mode="drop", unique_indices=True)
    return output


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A policy for `jax.checkpoint`. cuDNN's results have no name by which to keep them."""
    return primitive.name.startswith("dot_product_attention_fwd")
