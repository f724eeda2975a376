"""Reinforcement learning for language-model agents in JAX, with an audit of what moved.

The names in `__all__`, the command line and the config keys are the public API. Importing this
package does not import JAX.
"""

import importlib
import os
from typing import Any

from ml_collections import ConfigDict

from reef_jax import compat
from reef_jax.core.config import load_config, with_defaults
from reef_jax.core.config_checks import check_config
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Group, Outcome, Sample, Task, Trajectory
from reef_jax.judging.gate import Gate
from reef_jax.loop.run import launched
from reef_jax.loop.trainer import Trainer
from reef_jax.recipes.base import Batch, HarnessRecipe, Memory, WeightRecipe
from reef_jax.recipes.harness.patches import UnusableError
from reef_jax.recipes.harness.proposer import shown
from reef_jax.recipes.harness.step import Step
from reef_jax.recipes.weights.grpo import Grpo
from reef_jax.rollouts.openenv import OpenEnv
from reef_jax.tasks.rewards import math_reward

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Gate",
    "Group",
    "Grpo",
    "HarnessRecipe",
    "Memory",
    "OpenEnv",
    "Outcome",
    "RunError",
    "Sample",
    "Step",
    "Task",
    "Trainer",
    "Trajectory",
    "UnusableError",
    "UserError",
    "WeightRecipe",
    "load_config",
    "math_reward",
    "run",
    "shown",
]

compat.install()


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Runs or resumes `config` in `workdir`, and returns what it writes to `summary.json`."""

    def work() -> dict[str, Any]:
        check_config(whole := with_defaults(config))
        module = f"experiments.{whole.experiment}.experiment" if whole.experiment else "loop.run"
        return importlib.import_module(f"reef_jax.{module}").run(whole, workdir)

    return launched(work, workdir)
