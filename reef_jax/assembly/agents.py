"""Builds the agent that a config names, and its endpoint. With a URL, JAX is never imported."""

import contextlib
from collections.abc import Iterator, Mapping

from ml_collections import ConfigDict

from reef_jax.agent.episodes import Agent
from reef_jax.agent.harness import Harness, load_harness, read_harness
from reef_jax.agent.loop import ToolAgent
from reef_jax.agent.outside import OutsideAgent
from reef_jax.agent.toolbox import runs_code
from reef_jax.core.config_values import HARNESS_RECIPES, check_config
from reef_jax.core.endpoint import Endpoint
from reef_jax.core.errors import UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.sandbox.processes import Sandbox
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import open_tree


def checked_harness(config: ConfigDict, texts: Mapping[str, str] | None = None) -> Harness:
    """These files or else harness.folder's, once it is known that an episode's code can run."""
    harness = load_harness(config.harness.folder) if texts is None else read_harness(texts)
    if not config.agent.command and runs_code(config.agent.tools, harness):
        Sandbox(config.sandbox).check()
    return harness


def released_files(workdir: str, release: str) -> dict[str, str]:
    run = RunDirectory.existing(workdir)
    return open_tree(run.files, run.releases().find(release).files)


@contextlib.contextmanager
def open_agent(config: ConfigDict, workdir: str | None, release: str) -> Iterator[Agent]:
    check_config(config)
    texts = None
    if workdir:
        run = RunDirectory.existing(workdir)
        stored = run.releases().find(release)
        if stored.weights.tensors_hash and (config.agent.command or config.endpoint.url):
            raise UserError(
                "--workdir names local weights. Serve them, and give endpoint.url alone."
            )
        if stored.files or run.config().recipe in HARNESS_RECIPES:
            texts = open_tree(run.files, stored.files)
    harness = checked_harness(config, texts)
    if config.agent.command:
        agent = OutsideAgent(config, harness)
        agent.check()
        yield agent
        return
    with contextlib.ExitStack() as stack:
        yield ToolAgent(config, _endpoint(config, workdir, release, stack), harness)


def _endpoint(
    config: ConfigDict, workdir: str | None, release: str, stack: contextlib.ExitStack
) -> Endpoint:
    if config.endpoint.url:
        return HttpEndpoint.from_config(config.endpoint, attempts=config.endpoint.attempts)
    from reef_jax.assembly.models import open_for_sampling, start_engine

    return start_engine(*open_for_sampling(config, workdir, release), stack)
