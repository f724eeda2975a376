"""Works around XLA's CPU backend. Nothing here changes a result by more than rounding."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

FEW_QUERIES = 16


def matmul_precision(dtype: Any) -> jax.lax.Precision | None:
    """Full precision for float32, which accelerators would otherwise multiply at a lower one."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def _with_narrow(x: Float[Array, "... inputs"], times: Callable[[Array], Array]) -> Array:
    """Multiplies with a bfloat16 matrix, in float32, without a float32 copy of that matrix.

    A float32 `x` is split into two bfloat16 terms, which keep 16 of its bits. A single row is
    padded, since XLA's CPU backend would widen the matrix for it.
    """
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype == jnp.bfloat16:
        product = times(jnp.pad(rows, ((0, int(len(rows) == 1)), (0, 0))))[: len(rows)]
    else:
        high = jax.lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)
        both = times(jnp.concatenate([high, rows - high]).astype(jnp.bfloat16))
        product = both[: len(rows)] + both[len(rows) :]
    return product.reshape(*x.shape[:-1], -1)


def _product(left: Array, right: Array) -> Array:
    def plain(left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=matmul_precision(left.dtype))

    def widened(left: Array, right: Array) -> Array:
        times = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
        return _with_narrow(left, lambda rows: times(rows, right)).astype(left.dtype)

    if right.dtype != jnp.bfloat16:
        return plain(left, right)
    if left.dtype != jnp.bfloat16:
        return widened(left, right)
    # Asked for a bfloat16 result, the CPU backend takes a path that is five times as slow.
    return jax.lax.platform_dependent(left, right, cpu=widened, default=plain)


@jax.custom_vjp
def project(
    x: Float[Array, "... inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "... outputs"]:
    """The product `x @ weight`, with a gradient that transposes `x`.

    JAX's own rule transposes the incoming gradient. XLA's CPU backend fuses the activation's
    derivative into that strided copy, and then cannot vectorise it.
    """
    return _product(x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = inputs
    rows = x.reshape(-1, weight.shape[0])
    gradient = gradient.reshape(-1, weight.shape[1])
    of_weight = _product(rows.T, gradient).astype(weight.dtype)
    return _product(gradient, weight.T).reshape(x.shape), of_weight


project.defvjp(lambda x, weight: (_product(x, weight), (x, weight)), _backward)


def project_few(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "... outputs"]:
    """The product `x @ weight.T`, for the few rows of decoding.

    The CPU backend repacks its right operand on every call, and reads the left one in place. For
    a few rows that repacking costs more than the arithmetic, so barriers keep the weight left.
    """
    if weight.dtype == jnp.bfloat16:
        return _onto_narrow_rows(x, weight).astype(x.dtype)
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = jnp.matmul(weight, columns, precision=matmul_precision(x.dtype))
    return jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], -1)


def project_onto_rows(
    x: Float[Array, "batch time inputs"], table: Float[Array, "outputs inputs"], platform: str
) -> Float[Array, "batch time outputs"]:
    """The product `x @ table.T`, in float32."""
    exact: dict[str, Any] = {
        "precision": matmul_precision(x.dtype),
        "preferred_element_type": jnp.float32,
    }
    if table.dtype == jnp.bfloat16 and (platform == "cpu" or x.dtype != table.dtype):
        return _onto_narrow_rows(x, table)
    if platform == "gpu" and table.dtype == jnp.bfloat16:
        return _onto_rows_of_one_type(x, table)
    if platform != "cpu":
        return jnp.einsum("bti,oi->bto", x, table, **exact)
    # With three axes, XLA's CPU backend would transpose the gradient one element at a time.
    rows = x.reshape(-1, x.shape[-1])
    if x.shape[1] > 1 or len(rows) == 1:
        return jnp.einsum("ri,oi->ro", rows, table, **exact).reshape(*x.shape[:2], -1)
    # It also repacks the right operand on every call, which costs more than decoding's few rows of
    # arithmetic. The barrier stops it from swapping the two back.
    return jax.lax.optimization_barrier(jnp.einsum("oi,ri->or", table, rows, **exact)).T[:, None]


@jax.custom_vjp
def _onto_narrow_rows(x: Array, table: Array) -> Array:
    def times(rows: Array) -> Array:
        product = jnp.einsum("oi,ri->or", table, rows, preferred_element_type=jnp.float32)
        return jax.lax.optimization_barrier(product).T

    return _with_narrow(x, times)


def _onto_narrow_rows_backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, table = inputs
    rows = x.reshape(-1, x.shape[-1])
    gradient = gradient.reshape(-1, len(table)).astype(x.dtype)
    of_x = _product(gradient, table).reshape(x.shape)
    return of_x, _product(gradient.T, rows).astype(table.dtype)


_onto_narrow_rows.defvjp(
    lambda x, table: (_onto_narrow_rows(x, table), (x, table)), _onto_narrow_rows_backward
)


@jax.custom_vjp
def _onto_rows_of_one_type(x: Array, table: Array) -> Array:
    """The product for a GPU, where JAX's own gradient rule would widen the whole table."""
    return jnp.einsum("bti,oi->bto", x, table, preferred_element_type=jnp.float32)


_onto_rows_of_one_type.defvjp(
    lambda x, table: (_onto_rows_of_one_type(x, table), (x, table)), _onto_narrow_rows_backward
)


def rows_of(table: Float[Array, "rows width"], indices: Array, platform: str) -> Array:
    """Looks rows up. In a loop, the CPU backend would first widen all of a bfloat16 table."""
    if platform == "cpu" and table.dtype == jnp.bfloat16:
        table, indices = jax.lax.optimization_barrier((table, indices))
    return table[indices]


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """The cosines and sines. On a CPU, a loop keeps them from being recomputed for each head."""

    def plain(angles: Array) -> tuple[Array, Array]:
        return jnp.cos(angles), jnp.sin(angles)

    def unfused(angles: Array) -> tuple[Array, Array]:
        cos, sin = jax.lax.map(
            lambda is_sine: jnp.where(is_sine, jnp.sin(angles), jnp.cos(angles)), jnp.array([0, 1])
        )
        return cos, sin

    return jax.lax.platform_dependent(angles, cpu=unfused, default=plain)


def cache_dtype(platform: str, dtype: Any) -> Any:
    """The KV cache's type. A CPU would widen all of a bfloat16 cache to write one token."""
    return jnp.float32 if platform == "cpu" else dtype


def query_key_products(
    queries: Float[Array, "*batch queries size"], keys: Float[Array, "*batch keys size"]
) -> Float[Array, "*batch queries keys"]:
    """The scores of attention, before they are scaled.

    The CPU backend repacks the right operand. For a few queries, that must not be the keys.
    """
    exact: Any = {"precision": matmul_precision(keys.dtype), "preferred_element_type": jnp.float32}

    def plain(queries: Array, keys: Array) -> Array:
        return jnp.einsum("...qd,...kd->...qk", queries, keys, **exact)

    def swapped(queries: Array, keys: Array) -> Array:
        return jax.lax.optimization_barrier(plain(keys, queries)).swapaxes(-1, -2)

    if not 1 < queries.shape[-2] <= FEW_QUERIES:
        return plain(queries, keys)
    return jax.lax.platform_dependent(queries, keys, cpu=swapped, default=plain)


def read_tile(platform: str, rows: int) -> tuple[int, int]:
    """The rows and the tokens of the cache to read at a time. A CPU's loops cost far less."""
    return (math.gcd(rows, 4), 64) if platform == "cpu" else (math.gcd(rows, 64), 512)


def share_compiles_between_hosts() -> None:
    """Takes the process's number out of a CPU's cache keys, so all find process 0's compiles."""
    from jax._src import cache_key

    if jax.default_backend() == "cpu":
        cache_key._hash_accelerator_config = cache_key._hash_devices  # type: ignore[assignment]
