"""The matrix product of every projection, and the precision of every product."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def matmul_precision(dtype: Any) -> jax.lax.Precision | None:
    """Accelerators multiply float32 at a lower precision unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def _product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=matmul_precision(left.dtype))


@jax.custom_vjp
def project(
    x: Float[Array, "... inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "... outputs"]:
    """`x @ weight`, with a gradient that transposes `x`.

    JAX's own rule transposes the incoming gradient. XLA's CPU backend fuses the activation's
    derivative into that strided copy, and then cannot vectorise it.
    """
    return _product(x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = inputs
    rows, gradient = x.reshape(-1, weight.shape[0]), gradient.reshape(-1, weight.shape[1])
    return _product(gradient, weight.T).reshape(x.shape), _product(rows.T, gradient)


project.defvjp(lambda x, weight: (_product(x, weight), (x, weight)), _backward)


def project_onto_rows(
    x: Float[Array, "batch time inputs"], table: Float[Array, "outputs inputs"], platform: str
) -> Float[Array, "batch time outputs"]:
    """`x @ table.T`, in float32."""
    exact: dict[str, Any] = {
        "precision": matmul_precision(x.dtype),
        "preferred_element_type": jnp.float32,
    }
    if platform != "cpu":
        return jnp.einsum("bti,oi->bto", x, table, **exact)
    # With three axes, XLA's CPU backend would transpose the gradient one element at a time.
    rows = x.reshape(-1, x.shape[-1])
    if x.shape[1] > 1 or len(rows) == 1:
        return jnp.einsum("ri,oi->ro", rows, table, **exact).reshape(*x.shape[:2], -1)
    # It also repacks the right operand on every call, which costs more than decoding's few rows of
    # arithmetic. The barrier stops it from swapping the two back.
    return jax.lax.optimization_barrier(jnp.einsum("oi,ri->or", table, rows, **exact)).T[:, None]
