"""DAPO (arXiv:2503.14476): a higher upper clip, dynamic sampling and a soft length limit.

reef-jax run --config=dapo --workdir=runs/dapo

It varies `quickstart`; --config=dapo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.rollout.dynamic_rounds = 10
    config.rollout.overlong_buffer = config.sampling.get_ref("max_new_tokens") // 5
    config.loss.aggregation = "token_mean"
    config.loss.clip_high = 0.28
    config.loss.kl_coef = 0.0
    config.train.minibatches = 2  # With one update a step the clip would never bind.
    return config
