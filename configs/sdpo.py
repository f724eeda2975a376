"""Self-distillation (SDPO): the teacher follows the student, and sees a peer's right reply.

reef-jax run --config=sdpo --workdir=runs/sdpo

It varies `quickstart`; --config=sdpo:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.recipe = "teach"
    config.loss.aggregation = "token_mean"
    config.loss.kl_coef = 0.0
    config.loss.log_kl = False
    config.teacher.kind = "peer"
    config.teacher.divergence = "js"
    config.teacher.follow = 0.05
    return config
