"""GSPO (arXiv:2507.18071): one clipped ratio for each reply, not for each token.

reef-jax run --config=gspo --workdir=runs/gspo

It varies `quickstart`; --config=gspo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.loss.ratio = "seq_clip"
    config.loss.clip_low = 3e-4
    config.loss.clip_high = 4e-4
    config.loss.kl_coef = 0.0
    config.train.minibatches = 2  # With one update a step the ratio would always be 1.
    return config
