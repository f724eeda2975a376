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
