"""Architectures by hub name, for measurements that need no download."""

from dataclasses import replace

from reef_jax.core.errors import UserError, suggestion
from reef_jax.model.architecture import Architecture


def _qwen3(layers: int, width: int, mlp_width: int, heads: int, *, tied: bool) -> Architecture:
    return Architecture(
        layers, width, mlp_width, heads, 8, 128, 151_936, 40_960, tied, 1e6, qk_norm=True
    )


_QWEN3_4B = _qwen3(36, 2560, 9728, 32, tied=True)
KNOWN_SHAPES = {
    "tiny": Architecture(2, 32, 48, 4, 2, 16, 512, 2048, True, 1e6, qk_norm=True),  # For a dry run.
    "HuggingFaceTB/SmolLM2-135M-Instruct": Architecture(
        30, 576, 1536, 9, 3, 64, 49_152, 8192, True, 1e5, norm_epsilon=1e-5
    ),
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 3072, 16, tied=True),
    "Qwen/Qwen3-4B": _QWEN3_4B,
    "Qwen/Qwen3-4B-Thinking-2507": replace(_QWEN3_4B, rope_base=5e6, context=262_144),
    "Qwen/Qwen3-8B": _qwen3(36, 4096, 12_288, 32, tied=False),
    "Qwen/Qwen3-32B": _qwen3(64, 5120, 25_600, 64, tied=False),
}


def known_shape(name: str) -> Architecture:
    if name not in KNOWN_SHAPES:
        raise UserError(
            f"The shape of {name} is not shipped.{suggestion(name, KNOWN_SHAPES)} "
            f"Shipped: {', '.join(KNOWN_SHAPES)}."
        )
    return KNOWN_SHAPES[name]
