"""CISPO (arXiv:2506.13585): the ratio is a capped weight, so no token loses its gradient.

reef-jax run --config=cispo --workdir=runs/cispo

It varies `quickstart`; --config=cispo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.loss.function = "cispo"
    config.loss.clip_low = 1.0  # No floor.
    config.loss.clip_high = 4.0  # The cap is 1 more, which is TRL's epsilon_high=5.
    config.loss.aggregation = "token_mean"
    config.loss.kl_coef = 0.0
    return config
