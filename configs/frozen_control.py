"""The control for a served experiment: the same sessions and random numbers, and no learning.

reef-jax run --config=frozen_control --workdir=runs/frozen
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "homework_cpu") -> ConfigDict:
    config = load_config(parent)
    config.recipe = "none"
    return config
