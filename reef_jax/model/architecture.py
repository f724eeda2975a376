"""The shape of a Llama, Qwen2 or Qwen3 decoder, read from a Hugging Face `config.json`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reef_jax.core.chat import import_transformers
from reef_jax.core.errors import UserError, suggestion

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    tied: bool
    rope_base: float
    norm_epsilon: float = 1e-6
    rope_scaling: Llama3Scaling | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


def read_architecture(folder: Path) -> Architecture:
    """Refuses, by name, whatever the decoder would silently compute differently."""
    family = _family(folder / "config.json")
    try:
        # transformers fills in each family's defaults and converts the older RoPE layout.
        config = import_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validation raises types of its own.
        raise UserError(f"Cannot read {folder / 'config.json'}: {error}") from error
    rope = config.rope_parameters
    unsupported = {
        f"RoPE scaling {rope['rope_type']!r}": rope["rope_type"] not in ("default", "llama3"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        "sliding-window attention": "sliding_attention" in getattr(config, "layer_types", ()),
        "quantised weights (quantization_config)": hasattr(config, "quantization_config"),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise UserError(f"The model in {folder} uses {feature}, which is not supported.")
    attention_bias = family != "qwen2" and config.attention_bias
    heads = config.num_attention_heads
    return Architecture(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
        rope_base=float(rope["rope_theta"]),
        norm_epsilon=config.rms_norm_eps,
        rope_scaling=_llama3_scaling(rope) if rope["rope_type"] == "llama3" else None,
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
    )


def _family(path: Path) -> str:
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise UserError(
            f"{path.parent} has no config.json, so it is not a Hugging Face model folder. "
            "`reef-jax export` writes one from a run directory."
        ) from error
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}.") from error
    family, classes = config.get("model_type"), config.get("architectures") or []
    if family not in FAMILIES or set(classes) - {FAMILIES[family]}:
        raise UserError(
            f"{path} describes {', '.join(classes) or 'a model'} of type {family!r}, which is not "
            f"supported. Supported: {', '.join(FAMILIES.values())}."
        )
    return family


def _llama3_scaling(rope: dict[str, Any]) -> Llama3Scaling:
    return Llama3Scaling(
        rope["factor"],
        rope["low_freq_factor"],
        rope["high_freq_factor"],
        rope["original_max_position_embeddings"],
    )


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
