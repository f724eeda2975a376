"""Self-distillation (SDFT): the teacher is the frozen start, shown the row's demonstration.

reef-jax run --config=sdft --workdir=runs/sdft

It varies `quickstart`; --config=sdft:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.recipe = "teach"
    config.loss.aggregation = "token_mean"
    config.loss.kl_coef = 0.0
    config.loss.log_kl = False
    config.teacher.kind = "demonstration"
    config.teacher.divergence = "forward"
    config.rollout.prompts *= config.rollout.group_size
    config.rollout.group_size = 1
    return config
