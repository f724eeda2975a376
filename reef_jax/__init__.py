"""Reinforcement learning for language-model agents in JAX, with an audit of what moved.

The names in `__all__`, the command line and the config keys are the public API. Importing this
package does not import JAX.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from reef_jax.core.config import load_config, with_defaults
from reef_jax.core.config_values import HARNESS_RECIPES, check_config
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Task
from reef_jax.tasks.rewards import math_reward

if TYPE_CHECKING:
    from ml_collections import ConfigDict

__version__ = "0.1.0"
__all__ = ["RunError", "Task", "UserError", "load_config", "math_reward", "run"]


def run(config: "ConfigDict", workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Runs or resumes `config` in `workdir`, and returns what it writes to `summary.json`."""
    from reef_jax.assembly.launched import on_launched_hosts

    return on_launched_hosts(lambda: _run(config, workdir))


def _run(config: "ConfigDict", workdir: str | os.PathLike[str]) -> dict[str, Any]:
    if name := with_defaults(config).experiment:
        check_config(with_defaults(config))
        return importlib.import_module(f"reef_jax.experiments.{name}.experiment").run(
            config, workdir
        )
    if with_defaults(config).recipe in HARNESS_RECIPES:
        from reef_jax.assembly import searching

        return searching.run(config, workdir)
    from reef_jax.assembly import training

    return training.run(config, workdir)
