"""Dr. GRPO (arXiv:2503.20783): no division by the group's deviation or the reply's length.

reef-jax run --config=dr_grpo --workdir=runs/dr_grpo

It varies `quickstart`; --config=dr_grpo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.rollout.normalize_std = False
    config.loss.aggregation = "fixed_norm"
    config.loss.kl_coef = 0.0
    return config
