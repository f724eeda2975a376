"""`serve`: builds a server and the sources that it learns by.

The learner has a thread of its own. Its queue is the record store, so a crash loses nothing.
With `endpoint.url`, JAX is never imported.
"""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from ml_collections import ConfigDict

from reef_jax.agent.building import checked_harness
from reef_jax.agent.harness import load_harness
from reef_jax.core import hosts
from reef_jax.core.endpoint import Endpoint
from reef_jax.core.errors import Faults, UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.records import Task
from reef_jax.core.releases import DEFAULT_SCENARIO, BaseModel, ReleaseWeights
from reef_jax.loop.build_search import BuiltSearch, build_search, open_policy, open_proposer
from reef_jax.loop.run_log import RunLog
from reef_jax.loop.served_search import RecordsForFiles
from reef_jax.loop.worker import Sources, Stores, Worker
from reef_jax.recipes import checked_recipe, free_keys
from reef_jax.recipes.checks import trains_when_served
from reef_jax.serving.server import Server
from reef_jax.serving.service import Service
from reef_jax.store.heads import find_release
from reef_jax.store.records import Records
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Scenarios
from reef_jax.store.trees import store_tree

logger = logging.getLogger(__name__)

T = TypeVar("T")

# All other keys may change between two starts of a server.
FIXED = ("experiment", "model.lora_rank", "model.lora_alpha", "model.lora_targets")


class Proxy:
    """A model at a URL, in the place of a `LocalModel`."""

    context = None

    def __init__(self, settings: ConfigDict) -> None:
        self.identity = BaseModel(settings.model or "proxied", None, "", 0)
        self._endpoint = HttpEndpoint.from_config(settings)  # Its clients do their own retrying.

    def start(self) -> ReleaseWeights:
        return ReleaseWeights(self.identity)

    def open_endpoint(self, weights: ReleaseWeights) -> Endpoint:
        return self._endpoint


@contextlib.contextmanager
def running_server(
    config: ConfigDict,
    run: RunDirectory,
    inputs: Mapping[str, str] | None = None,
    gate_tasks: Sequence[Task] = (),
) -> Iterator[str]:
    """Yields the URL, once all is compiled. With `inputs`, the config is held as a run's is.

    `gate_tasks` take the place of the config's held-out tasks in a gate on weights.
    Only process 0 listens. Another stays in this block until that one has left it.
    """
    is_run = run.is_training_run()
    recipe = checked_recipe(config, is_served=True, is_run=is_run)
    trains = trains_when_served(recipe, config, is_run=is_run)
    is_local = not config.endpoint.url
    seed_tree = load_harness(config.harness.folder).files
    with contextlib.ExitStack() as stack:
        search = None
        if recipe.changes == "files" and not is_run:
            search = build_search(config, run, stack)
            seed_tree = checked_harness(config).files
        if is_local:
            from reef_jax.loop.served_model import LocalModel
            from reef_jax.loop.served_training import weight_sources
            from reef_jax.model.runtime import prepare_runtime

            prepare_runtime()

        stack.enter_context(run.lock())
        server = _made_on_leader(
            lambda: stack.enter_context(contextlib.closing(Server(config.server)))
        )
        url = hosts.on_leader(lambda: server.url)()
        run.check_resumable(config, fixed=None if inputs else FIXED, free=free_keys(config))
        if run.is_training_run() and run.releases().head():
            find_release(run, "head")  # It refuses a head that is older than the training.
        _make_private(run)

        local = None
        if is_local:
            local = LocalModel(config, run, stack, recipe, trains=trains, gate_tasks=gate_tasks)
        model = local or Proxy(config.endpoint)
        _record_config(config, run, {"model.name": model.identity.fingerprint}, inputs)
        first = model.start(), store_tree(run.files, seed_tree)
        stores = _open_stores(config, run, stack, model.open_endpoint, first)

        log = RunLog(config, run)
        faults = Faults()
        stop = threading.Event()
        sources = None
        if search:
            sources = _file_sources(search, run, stack, stores, log, stop)
        elif local and trains:
            sources = weight_sources(local, stores, log, faults, stop)
        else:
            cause = f"recipe={config.recipe}" if is_local else "endpoint.url"
            logger.info("With %s, chats are recorded and nothing is learned.", cause)
        worker = stack.enter_context(contextlib.closing(Worker(sources, stores, faults, stop)))

        if hosts.is_leader():
            service = Service(
                config,
                run,
                stores.scenarios,
                stores.records,
                faults,
                worker if sources else None,
                model.context,
                recipe.takes_requests,
                is_experiment=bool(inputs),
            )
            stack.enter_context(server.serving(service))
        yield url


def _made_on_leader(make: Callable[[], T]) -> T:
    """Makes an object on process 0. The other hosts share any error, and get None in its place."""
    made: list[T] = []
    hosts.on_leader(lambda: made.append(make()))()
    return made[0] if made else cast(T, None)


def _open_stores(
    config: ConfigDict,
    run: RunDirectory,
    stack: contextlib.ExitStack,
    open_endpoint: Callable[[ReleaseWeights], Endpoint],
    first: tuple[ReleaseWeights, Mapping[str, str]],
) -> Stores:
    def open_records() -> Records:
        return stack.enter_context(contextlib.closing(Records(run.records_file)))

    def open_scenarios() -> Scenarios:
        scenarios = Scenarios(run, records, open_endpoint, first, config.server.max_scenarios)
        scenarios.ensure(DEFAULT_SCENARIO)
        return scenarios

    records = _made_on_leader(open_records)
    return Stores(records, _made_on_leader(open_scenarios))


def _file_sources(
    search: BuiltSearch,
    run: RunDirectory,
    stack: contextlib.ExitStack,
    stores: Stores,
    log: RunLog,
    stop: threading.Event,
) -> Sources:
    config = search.config
    proposer = open_proposer(config, run, stack)
    # The search has its own endpoint for a URL, since the one that clients get never tries again.
    policy = open_policy(config, run, stack).endpoint if config.endpoint.url else None
    open_source = functools.partial(
        RecordsForFiles,
        search=search,
        stores=stores,
        log=log,
        stop=stop,
        policy=policy,
        proposer=proposer,
    )
    return Sources("report", open_source)


@hosts.on_leader
def _make_private(run: RunDirectory) -> None:
    """Closes the run directory to other accounts. A bucket has its own rules."""
    for folder in (run.disk, run.path):
        try:
            if "://" not in str(folder) and os.stat(folder).st_mode & 0o077:
                os.chmod(folder, 0o700)
        except OSError as error:
            raise UserError(
                f"{folder} would hold people's chats, and cannot be made private: "
                f"{error.strerror}. Choose a --workdir that you own."
            ) from error


def _record_config(
    config: ConfigDict, run: RunDirectory, model: dict[str, str], inputs: Mapping[str, str] | None
) -> None:
    if inputs:
        run.record(config, model | dict(inputs), free=free_keys(config))
    elif run.is_training_run():  # Its head may be served, but its config and metrics are its own.
        run.check_resumable(config, model, (*FIXED, "recipe"))
    else:
        run.record(config, model, FIXED)
