"""A search under `reef-jax run`: steps until a limit is reached, then the sealed comparison."""

import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.records import Task
from reef_jax.harness_loop.confirmation import compare, examine, quoted_tasks
from reef_jax.harness_loop.journal import COSTS, VERDICTS
from reef_jax.harness_loop.runner import Runner
from reef_jax.harness_loop.search import Parts, Search
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import MetricsLog
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import tree_id

logger = logging.getLogger(__name__)


def run_search(search: Search, parts: Parts, run: RunDirectory, sealed: Sequence[Task]) -> Json:
    """Runs or resumes it, and returns its entries in `summary.json`."""
    config, journal = search.config, search.journal
    _warn_of_a_small_budget(config, parts)
    done = journal.last["step"]
    log = MetricsLog(run.metrics_file, run.tensorboard, resume_after=max(0, done - 1))
    if done:
        search.release()
        search.log(log)
    while journal.last["step"] < config.steps and not search.limit_reached():
        run.summary_file.unlink(missing_ok=True)
        journal.append(search.attempt(parts, search.next_request()))
        search.release()
        search.log(log)
        logger.info("Step %d: %s", journal.last["step"], search.outcome())
    final = search.history.newest()
    scores = _confirm(search, parts.runner, run, sealed)
    if sealed:
        for step, when in ((0, "before"), (journal.last["step"], "after")):
            log.board.draw(step, {"eval/accuracy": scores[f"eval_{when}"]})
    splits = {**parts.tasks._asdict(), "sealed": sealed}
    return {
        "recipe": config.recipe,
        "steps": journal.last["step"],
        "stopped_by": search.limit_reached() or "steps",
        "proposals": {verdict: journal.verdicts[verdict] for verdict in VERDICTS},
        "spent": {cost: journal.spent[cost] for cost in COSTS},
        **scores,
        "quoted_tasks": quoted_tasks(search.tree(final), splits),
        "release": final.id,
        "pending": final.pending,
    }


def _warn_of_a_small_budget(config: ConfigDict, parts: Parts) -> None:
    needed = parts.recipe.first_cost(config, len(parts.tasks.select) * config.search.repeats)
    if 0 < config.search.budget < needed:
        logger.warning(
            "search.budget=%d is too small to search: one proposal takes %d episodes.",
            config.search.budget,
            needed,
        )


def _confirm(search: Search, runner: Runner, run: RunDirectory, sealed: Sequence[Task]) -> Json:
    if not sealed:
        return {"eval_size": 0, "eval_before": None, "eval_after": None}
    seed, final = (search.tree(r) for r in (search.history.find("first"), search.history.newest()))
    path = run.confirmations / f"{tree_id(final)[:16]}.json"
    if not path.exists():
        logger.info("Comparing the final tree with the seed, on %d sealed tasks.", len(sealed))
        trees = [seed] if final == seed else [seed, final]
        write_json(path, examine(runner, trees, sealed))
    stored = read_json(path)
    return compare(search.config, stored["sides"][0], stored["sides"][-1]) | {
        # Each look after the first, as when a run is extended, weakens the seal.
        "eval_looks": len(list(run.confirmations.glob("*.json"))),
        "eval_file": path.relative_to(run.path).as_posix(),
        "eval_spent": stored["spent"],
    }
