"""The local model of a server: its engine, and the releases that the engine can hold."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Endpoint
from reef_jax.core.records import Task
from reef_jax.core.releases import ReleaseWeights
from reef_jax.learning.losses import check_loss
from reef_jax.learning.optimizers import make_optimizer
from reef_jax.loop.agents import open_environment
from reef_jax.loop.publishing import Publisher
from reef_jax.model.policy import Weights
from reef_jax.model.weights import adapter_names
from reef_jax.recipes import find_recipe
from reef_jax.recipes.base import Recipe
from reef_jax.recipes.checks import NO_GATE
from reef_jax.resources.run_models import RunModels
from reef_jax.rollouts.environments import Environment
from reef_jax.store.releases import read_weights
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import load_held_out

logger = logging.getLogger(__name__)


class LocalModel:
    """The engine around one copy of the base weights, and the gate's tasks if it trains."""

    def __init__(
        self,
        config: ConfigDict,
        run: RunDirectory,
        stack: contextlib.ExitStack,
        recipe: type[Recipe],
        *,
        trains: bool,
        gate_tasks: Sequence[Task] = (),
    ) -> None:
        """Checks all that the config names. Nothing is loaded or compiled before `start`."""
        self.config = config
        self.run = run
        self.gate_tasks: list[Task] = []
        self.env = Environment(config, None)
        if trains:
            check_loss(config, find_recipe(config).arrays)
            make_optimizer(config)
        if trains and config.gate.policy not in NO_GATE:
            self.gate_tasks = list(gate_tasks) or load_held_out(
                config.data, has_env=bool(config.env)
            )
            self.env = open_environment(config)
            stack.callback(self.env.close)
            self.env.held_out.check(self.gate_tasks)
        has_master_copy = recipe.changes == "weights"
        self.models = RunModels(config, run, stack, trains=has_master_copy, is_served=True)
        self.models.model.prompts(self.gate_tasks, are_episodes=True)  # It refuses long ones.
        self.context = self.models.model.served_context
        self.identity = self.models.identity
        self.publisher = Publisher(run, self.models.policy, self.identity)

    def start(self) -> ReleaseWeights:
        """Starts the engine, and returns the weights that a new scenario begins with."""
        models = self.models
        name = self.config.model.name
        logger.info("Loading %s, and compiling. Later starts reuse the compiles.", name)
        history = self.run.releases()
        if history.head():
            self._first = history.find("first").weights
        else:
            adapter = {name: models.starting_weights[name] for name in adapter_names(models.policy)}
            self._first = self.publisher.starting_weights(adapter)
        models.endpoint.engine.load = self._load_release
        return self._first

    def open_endpoint(self, weights: ReleaseWeights) -> Endpoint:
        """Returns an endpoint on the one engine that samples from these weights."""
        starting = self.models.endpoint
        if weights == self._first:
            return starting
        return replace(starting, held=starting.engine.hold_release(asdict(weights)))

    def _load_release(self, stored: dict) -> Weights:
        trained = self.publisher.load(read_weights(stored), self.models.policy.settings.dtype)
        return self.models.endpoint.held.weights | trained
