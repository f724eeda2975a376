"""Builds a search over the harness. With URLs for its models, JAX is never imported."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.agent.episodes import Agent
from reef_jax.agent.harness import CODE_KINDS, Harness, load_harness
from reef_jax.agent.loop import ToolAgent
from reef_jax.agent.outside import OutsideAgent
from reef_jax.assembly.agents import checked_harness, open_agent
from reef_jax.checkpoints.audit import audit
from reef_jax.core.config import with_defaults, with_overrides
from reef_jax.core.config_checks import check_search_config
from reef_jax.core.endpoint import ChatRequest, Endpoint, Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.releases import BaseModel, ReleaseWeights
from reef_jax.core.text_files import read_text
from reef_jax.harness_loop import confirmation, skillclaw
from reef_jax.harness_loop.gepa import recipe as gepa
from reef_jax.harness_loop.grading import Grader
from reef_jax.harness_loop.meta_harness import recipe as meta_harness
from reef_jax.harness_loop.offline import run_search
from reef_jax.harness_loop.reefine import recipe as reefine
from reef_jax.harness_loop.runner import Runner
from reef_jax.harness_loop.search import Parts, Search
from reef_jax.harness_loop.step import SearchTasks
from reef_jax.sandbox.processes import Sandbox
from reef_jax.store.files import write_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import store_tree
from reef_jax.tasks.rewards import configured_reward
from reef_jax.tasks.splits import eval_names, fingerprint, load_held_out, load_splits, set_aside

logger = logging.getLogger(__name__)

RECIPES = {
    "reefine": reefine.RECIPE,
    "skillclaw": skillclaw.RECIPE,
    "gepa": gepa.RECIPE,
    "meta_harness": meta_harness.RECIPE,
}


class Frozen(NamedTuple):
    identity: BaseModel
    endpoint: Endpoint
    hash_weights: Callable[[], str | None]  # Of those that it samples from; None behind a URL.


class Plan:
    """All of a search that needs no model, checked before one is loaded."""

    def __init__(self, config: ConfigDict, run: RunDirectory | None = None) -> None:
        check_search_config(config)
        self.config, self._run = config, run
        self._grader = Grader(config, configured_reward(config))
        if len(eval_names(config.data)) > 1:
            logger.warning(
                "A search keeps every set of data.eval unseen, but scores only the first."
            )
        splits = load_splits(config.data, run.recorded("data.eval") if run else "")
        self.sealed = splits.held_out
        self.tasks = SearchTasks(*set_aside(splits.train, config.search.select_size))
        if not self.tasks.train:
            raise UserError(
                f"{config.data.train} needs more tasks: some to read, some to select by."
            )
        self._grader.check([*splits.train, *splits.held_out])
        if _may_run_code(config):
            Sandbox(config.sandbox).check()
        for folder in config.meta_harness.baselines:
            load_harness(folder)
        if config.meta_harness.steering:
            read_text(config.meta_harness.steering)
        if config.agent.command:
            OutsideAgent(config, Harness()).check()
            if not config.endpoint.url:
                raise UserError("agent.command cannot reach a local model. Give endpoint.url.")
        if {"check_answer", "run_tests"} & set(config.agent.tools) and not config.agent.command:
            logger.warning(
                "With check_answer or run_tests in agent.tools, episodes can ask the verifier."
            )

    def close(self) -> None:
        self._grader.reward.close()

    def open_proposer(self, stack: contextlib.ExitStack) -> Endpoint | None:
        """None if the policy proposes."""
        config, settings = self.config, self.config.proposer
        if settings.url:
            return HttpEndpoint.from_config(settings, attempts=config.endpoint.attempts)
        if not settings.model:
            return None
        own = {"server.context": settings.context, "server.slots": settings.slots}
        own |= {"model.name": settings.model, "model.revision": ""}
        return _load(with_overrides(config, own), stack, self._run).endpoint

    def parts(self, proposer: Endpoint | None, policy: Endpoint) -> Parts:
        runner = Runner(self.config, functools.partial(_agent, self.config, policy), self._grader)
        return Parts(RECIPES[self.config.recipe], self.tasks, runner, proposer or policy)


def _may_run_code(config: ConfigDict) -> bool:
    writes_code = bool(set(CODE_KINDS) & set(config.search.kinds))
    return {
        "reefine": writes_code or config.reefine.form == "agent",
        "meta_harness": writes_code or config.meta_harness.form == "browse",
    }.get(config.recipe, False)


def _agent(config: ConfigDict, endpoint: Endpoint, harness: Harness) -> Agent:
    if config.agent.command:
        return OutsideAgent(config, harness)
    return ToolAgent(config, endpoint, harness)


def open_policy(
    config: ConfigDict, stack: contextlib.ExitStack, run: RunDirectory | None = None
) -> Frozen:
    settings = config.endpoint
    if not settings.url:
        return _load(config, stack, run)
    endpoint = HttpEndpoint.from_config(settings, attempts=settings.attempts)
    if config.agent.command:  # Its failures look like crashes, so every step would be a tie.
        endpoint.submit(ChatRequest([{"role": "user", "content": "Hello."}], max_tokens=1)).result()
    return Frozen(BaseModel(settings.model or "proxied", None, "", 0), endpoint, lambda: None)


def _load(config: ConfigDict, stack: contextlib.ExitStack, run: RunDirectory | None) -> Frozen:
    from reef_jax.assembly.models import open_frozen, start_engine
    from reef_jax.model.weights import hash_in_memory

    logger.info("Loading %s, and compiling. Later starts reuse the compiles.", config.model.name)
    model, weights = open_frozen(config, run)
    endpoint = start_engine(model, weights, stack)
    return Frozen(model.identity(), endpoint, lambda: hash_in_memory(endpoint.held.weights))


def run(config: ConfigDict, workdir: str | os.PathLike[str]) -> Json:
    config, directory = with_defaults(config), RunDirectory(workdir)
    check_search_config(config)
    with directory.lock(), contextlib.ExitStack() as stack:
        directory.check_resumable(config)
        history, plan = directory.releases(), Plan(config, directory)
        stack.callback(plan.close)
        # On a restart the stored seed counts, whatever has become of harness.folder.
        seed = None if history.head() else checked_harness(config).files
        policy = open_policy(config, stack, directory)
        parts = plan.parts(plan.open_proposer(stack), policy.endpoint)
        inputs = {
            "model.name": policy.identity.fingerprint,
            "data.train": fingerprint([*plan.tasks.train, *plan.tasks.select]),
            "data.eval": fingerprint(plan.sealed),
        }
        directory.record(config, inputs)
        if seed is not None:
            files = store_tree(directory.files, seed)
            history.publish("creation", 0, ReleaseWeights(policy.identity), files=files)
        before = policy.hash_weights()
        summary = run_search(Search(config, directory, history), parts, directory, plan.sealed)
        if (after := policy.hash_weights()) != before:
            raise RunError("The weights in memory changed during the search. Its scores are void.")
        summary |= {"weights_hash_before": before, "weights_hash_after": after}
        summary |= audit(directory.weights, history.find("first"), history.newest()).summary()
        write_json(directory.summary_file, summary)
        return summary


def evaluate(config: ConfigDict, workdir: str | None = None, release: str = "head") -> Json:
    """The accuracy of a release's harness, or else of harness.folder, on the sealed tasks."""
    if not config.data.eval_size:
        raise UserError("data.eval_size=0 turns evaluation off. Give it the number of tasks.")
    grader, tasks = (
        Grader(config, configured_reward(config)),
        load_held_out(config.data),
    )
    grader.check(tasks)
    with open_agent(config, workdir, release) as agent:
        runner = Runner(config, lambda harness: agent, grader)
        [side] = confirmation.examine(runner, [agent.harness.files], tasks)["sides"]
    return confirmation.report(config, side)
