"""Rotary position embeddings (arXiv:2104.09864), in Hugging Face's split-halves layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reef_jax.model.architecture import Architecture

Rotation = tuple[Float[Array, "batch time 1 half"], Float[Array, "batch time 1 half"]]


def frequencies(architecture: Architecture) -> np.ndarray:
    size = architecture.head_size
    plain = architecture.rope_base ** (-np.arange(0, size, 2) / size)
    scaling = architecture.rope_scaling
    if scaling is None:
        return plain
    # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
    turns = scaling.original_context * plain / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0.0, 1.0])
    return kept * plain + (1 - kept) * plain / scaling.factor


def rotation_at(positions: Int[Array, "batch time"], architecture: Architecture) -> Rotation:
    angles = positions[..., None, None] * frequencies(architecture).astype(np.float32)
    # In a loop, which XLA does not fuse: it would compute these again for each head of each layer.
    cos, sin = jax.lax.map(
        lambda is_sine: jnp.where(is_sine, jnp.sin(angles), jnp.cos(angles)), jnp.array([0, 1])
    )
    return cos, sin


def rotate(
    x: Float[Array, "batch time heads size"], rotation: Rotation
) -> Float[Array, "batch time heads size"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)
