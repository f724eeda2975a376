"""RLOO (arXiv:2402.14740): a reply's baseline is the mean reward of the others in its group.

reef-jax run --config=rloo --workdir=runs/rloo

It varies `quickstart`; --config=rloo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.rollout.advantage = "rloo"
    config.loss.aggregation = "fixed_norm"  # A reply's summed log-prob, up to a constant.
    return config
