"""Trains a reward model on planted errors, and then the policy on its scores and the outcome.

reef-jax run --config=process_rewards --workdir=runs/process_rewards
"""

from ml_collections import ConfigDict
from reef_jax.configs import quickstart


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.steps = 16
    config.process.scorer = "prm"
    config.process.mode = "stepwise"
    config.prm.steps = 80
    config.prm.learning_rate = 1e-3
    config.data.system_prompt = "Write the sum on one line, and the answer on the next."
    return config
