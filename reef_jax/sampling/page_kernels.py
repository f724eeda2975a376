"""The kernels that read the paged cache for one new token a row: Pallas's on a TPU, and cuDNN's.

Both multiply in bfloat16, and know no window. `cache._read_rows` is their reference.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Queries = Float[Array, "rows heads size"]
Pool = Float[Array, "kv_heads pages page size"]
Tables = Int[Array, "rows table"]
Lengths = Int[Array, "rows"]

# A TPU kernel holds its page tables and lengths in 1 MiB of scalar memory, which has other uses.
MOST_SCALAR_BYTES = (1 << 19) - 1


def rows_in_scalar_memory(table: int) -> int:
    return max(1, MOST_SCALAR_BYTES // (4 * (table + 1)))


def read_by_pallas(
    queries: Queries, keys: Pool, values: Pool, tables: Tables, lengths: Lengths, *, interpret: bool
) -> Queries:
    """JAX's kernel for a TPU, on as many rows at a time as its scalar memory has room for."""
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    scaled = (queries * queries.shape[-1] ** -0.5).astype(keys.dtype)
    most = rows_in_scalar_memory(tables.shape[1])
    parts = []
    with tpu.force_tpu_interpret_mode(tpu.InterpretParams() if interpret else None):  # type: ignore[arg-type]
        for start in range(0, len(queries), most):
            own = slice(start, start + most)
            inputs = scaled[own], keys, values, lengths[own], tables[own]
            parts.append(paged_attention(*inputs, pages_per_compute_block=32))
    return jnp.concatenate(parts).astype(queries.dtype)


def read_by_cudnn(
    queries: Queries, keys: Pool, values: Pool, tables: Tables, lengths: Lengths
) -> Queries:
    """cuDNN's kernel, which has no public name in JAX.

    It wants pages on a pool's first axis. So each key-value head of a row counts as a row of its
    own, and the pool is read where it lies.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    _allow_any_pool(cudnn)
    kv_heads, pages, page, size = keys.shape
    rows = len(queries) * kv_heads
    by_head = tables[:, None] + pages * jnp.arange(kv_heads)[:, None]
    own_tables = by_head.reshape(rows, 1, -1, 1)
    output = cudnn.paged_attention(
        queries.astype(keys.dtype).reshape(rows, 1, -1, size),
        keys.reshape(-1, page, 1, size),
        values.reshape(-1, page, 1, size),
        jnp.ones(rows, jnp.int32),
        jnp.repeat(lengths, kv_heads),
        own_tables,
        own_tables,
        scale=size**-0.5,
        mask_type=cudnn.MaskType.PADDING,
    )
    return output.reshape(queries.shape).astype(queries.dtype)


@functools.cache
def _allow_any_pool(cudnn: Any) -> None:
    """Lifts JAX's check that a pool has one page for each entry of the tables.

    cuDNN takes any number, so the check is shown a pool of that size. The rest of it holds.
    """
    check: Callable[..., None] = cudnn.check_layout

    def check_layout(query: Array, key: Any, value: Any, *others: Any) -> None:
        if (table := others[-2]) is not None:
            key, value = (
                jax.ShapeDtypeStruct((table.size, *pool.shape[1:]), pool.dtype)
                for pool in (key, value)
            )
        check(query, key, value, *others)

    cudnn.check_layout = check_layout
