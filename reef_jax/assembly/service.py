"""Builds a running server. With `endpoint.url`, JAX is never imported."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping

from ml_collections import ConfigDict

from reef_jax.assembly.agents import checked_harness
from reef_jax.assembly.searching import Plan, open_policy
from reef_jax.core.config_checks import check_serving_config
from reef_jax.core.config_values import HARNESS_RECIPES, ONLINE_RECIPES
from reef_jax.core.endpoint import Endpoint
from reef_jax.core.errors import Faults
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.releases import DEFAULT_SCENARIO, BaseModel, ReleaseWeights
from reef_jax.harness_loop.served import ServedSearch
from reef_jax.serving.server import Server
from reef_jax.serving.service import Service
from reef_jax.serving.worker import Worker
from reef_jax.store.records import Records
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Scenarios
from reef_jax.store.trees import read_folder, store_tree

logger = logging.getLogger(__name__)

# All other keys may change between two starts of a server.
FIXED = ("experiment", "model.lora_rank", "model.lora_alpha", "model.lora_targets")


class Proxy:
    """What `LocalModel` is for our own weights, for a URL."""

    context = None

    def __init__(self, settings: ConfigDict) -> None:
        self.identity = BaseModel(settings.model or "proxied", None, "", 0)
        self._endpoint = HttpEndpoint.from_config(settings)  # Its clients do their own retrying.

    def start(self, stack: contextlib.ExitStack) -> ReleaseWeights:
        return ReleaseWeights(self.identity)

    def open_endpoint(self, weights: ReleaseWeights) -> Endpoint:
        return self._endpoint


@contextlib.contextmanager
def running_server(
    config: ConfigDict, run: RunDirectory, inputs: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yields the URL, once all is compiled. With `inputs`, the config is held as a run's is."""
    check_serving_config(config)
    texts = read_folder(config.harness.folder) if config.harness.folder else {}
    plan = None
    run.refresh()
    if config.recipe in HARNESS_RECIPES and not run.is_training_run():
        plan = Plan(config, run)
        texts = dict(checked_harness(config).files)
    if not config.endpoint.url:
        from reef_jax.assembly.local_model import LocalModel
        from reef_jax.model.runtime import prepare_runtime

        prepare_runtime()
    with contextlib.ExitStack() as stack:
        stack.enter_context(run.lock())
        server = stack.enter_context(contextlib.closing(Server(config.server)))
        run.check_resumable(config, fixed=None if inputs else FIXED)
        model = Proxy(config.endpoint) if config.endpoint.url else LocalModel(config, run)
        _record_config(config, run, {"model.name": model.identity.fingerprint}, inputs)
        records, faults = (
            stack.enter_context(contextlib.closing(Records(run.records_file))),
            Faults(),
        )
        first = model.start(stack), store_tree(run.files, texts)
        scenarios = Scenarios(run, records, model.open_endpoint, first, config.server.max_scenarios)
        if DEFAULT_SCENARIO not in scenarios:
            scenarios.ensure(DEFAULT_SCENARIO)
        learner = None
        if plan:
            parts_for = functools.partial(plan.parts, plan.open_proposer(stack))
            patient = open_policy(config, stack).endpoint if config.endpoint.url else None
            learner = Worker(
                ServedSearch(config, parts_for, run, scenarios, records, patient), scenarios, faults
            )
        elif config.recipe in ONLINE_RECIPES and not isinstance(model, Proxy):
            learner = Worker(model.learner(scenarios, records, faults), scenarios, faults)
        if learner:
            stack.callback(learner.close)
        else:
            cause = "endpoint.url" if config.endpoint.url else f"recipe={config.recipe}"
            logger.info("With %s, chats are recorded and nothing is learned.", cause)
        service = Service(config, run, scenarios, records, faults, learner, model.context)
        with server.serving(service):
            yield server.url


def _record_config(
    config: ConfigDict, run: RunDirectory, model: dict[str, str], inputs: Mapping[str, str] | None
) -> None:
    if inputs:
        run.record(config, model | dict(inputs))
    elif run.is_training_run():  # Its head may be served, but its config and metrics are its own.
        run.check_resumable(config, model, (*FIXED, "recipe"))
    else:
        run.record(config, model, FIXED)
