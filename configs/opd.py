"""On-policy distillation: a larger frozen model scores the tokens that the student samples.

reef-jax run --config=opd --workdir=runs/opd

It varies `quickstart`; --config=opd:gsm8k_grpo varies that config instead.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "quickstart") -> ConfigDict:
    config = load_config(parent)
    config.recipe = "teach"
    config.loss.aggregation = "token_mean"
    config.loss.kl_coef = 0.0
    config.loss.log_kl = False
    config.teacher.model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.loss.ratio = "none"
    return config
