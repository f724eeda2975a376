"""A loss: the plain policy gradient, with a bonus for entropy.

reef-jax run --config=quickstart --workdir=runs/entropy \
  --config.loss.function=loss.py:with_entropy_bonus --config.user.bonus=0.01
"""


def with_entropy_bonus(logp, advantage, entropy, config):
    return -advantage * logp - config.user.bonus * entropy
