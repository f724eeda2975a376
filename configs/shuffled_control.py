"""The control: is anything gained when the rewards are shuffled within each group?

reef-jax run --config=shuffled_control --workdir=runs/shuffled_control

It varies `quickstart`; --config=shuffled_control:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.rollout.shuffle_rewards = True
    return config
