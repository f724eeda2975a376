"""The homework experiment with OLMo-2-1B, which can get the answers, on a CPU with 9 GB.

reef-jax run --config=homework_olmo --workdir=runs/homework_olmo
"""

from ml_collections import ConfigDict

from reef_jax.configs import homework_cpu


def get_config() -> ConfigDict:
    config = homework_cpu.get_config()
    config.model.name = "allenai/OLMo-2-0425-1B-Instruct"
    config.model.dtype = "bfloat16"
    # Asked for the steps, this model runs out of tokens, and never writes a reply to reward.
    config.homework.opening = "Hey, here is my homework. Can you solve it? Keep it short."
    config.sampling.max_new_tokens = 256
    # These are `homework_trial:no_momentum`'s, which were chosen on other problems.
    config.openclaw.approved_weight = 0.0
    config.optimizer.b1 = 0.0
    config.optimizer.learning_rate = 2e-4
    config.homework.parallel = 4  # As many as an update takes. Four cost little more than one.
    config.server.slots = 32
    config.server.context = 1024
    config.sampling.cache_tokens = 8192
    return config
