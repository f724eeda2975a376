"""REINFORCE++ (arXiv:2501.03262): rewards standardised over all of a step's tokens.

reef-jax run --config=reinforce_pp --workdir=runs/reinforce_pp

It varies `quickstart`; --config=reinforce_pp:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    # The form with a baseline has grpo here, and rollout.normalize_std=false.
    config.rollout.advantage = "reinforce"
    config.rollout.whiten = True
    config.loss.aggregation = "token_mean"
    return config
