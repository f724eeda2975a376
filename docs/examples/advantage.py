"""An advantage: a reply's rank in its group, less a charge for its length.

reef-jax run --config=quickstart --workdir=runs/ranked \
  --config.rollout.advantage=advantage.py:ranked --config.user.length_cost=0.01
"""

import numpy as np


def ranked(rewards, trajectories, config):
    beaten = np.sign(rewards[:, None] - rewards[None, :]).mean(axis=1)
    lengths = np.array([len(trajectory.token_ids) for trajectory in trajectories])
    return beaten - config.user.length_cost * (lengths - lengths.mean())
