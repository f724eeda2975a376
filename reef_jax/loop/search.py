"""Tasks as the source for the file trainer, as under `run`, and the summary of such a search."""

import contextlib
import logging
from collections.abc import Sequence

from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.errors import UserError
from reef_jax.core.progress import MAIN, Bar
from reef_jax.loop.build_search import BuiltSearch
from reef_jax.loop.file_trainer import Assignment, FileTrainer, Searched
from reef_jax.loop.loop import run_loop
from reef_jax.loop.run_log import Report, RunLog
from reef_jax.recipes import shipped_keys
from reef_jax.recipes.harness.journal import Journal
from reef_jax.rollouts.evaluation import NOT_EVALUATED
from reef_jax.rollouts.sealed import compare_sides, quoted_tasks, run_sealed
from reef_jax.rollouts.stored_evaluations import is_current
from reef_jax.rollouts.trials import Trials
from reef_jax.store.files import exists, read_json, write_json
from reef_jax.store.pictures import store_pictures
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import tree_id

logger = logging.getLogger(__name__)

COSTS = (
    "episodes",
    "dropped_episodes",
    "policy_calls",
    "policy_prompt_tokens",
    "policy_completion_tokens",
    "proposer_calls",
    "proposer_prompt_tokens",
    "proposer_completion_tokens",
    "proposer_faults",
)
# The keys that say how a search goes, which the seed's score does not depend on.
SEARCH_KEYS = ("recipe", "search.", "proposer.", "gate.")
VERDICTS = ("accepted", "rejected", "skipped")


class TasksForFiles:
    """A source of `config.steps` steps, or of as many as the search's limits allow."""

    def __init__(self, search: BuiltSearch, journal: Journal) -> None:
        self._search = search
        self._journal = journal

    def next(self) -> Assignment | None:
        config = self._search.config
        done = self._journal.steps
        if done >= config.steps or self._journal.limit_reached(config):
            return None
        requests = self._search.recipe.requests(config)
        return Assignment(requests[done] if done < len(requests) else "")

    def commit(self, candidate: Searched) -> Report | None:
        journal = self._journal
        journal.append(candidate.record)
        journal.publish()
        logger.info("Step %d: %s", journal.steps, journal.outcome())
        return last_report(journal, candidate.rollouts)

    def save(self, *, is_stopping: bool = False) -> None:
        """Does nothing, since the journal holds all that a resume needs."""


def search_on_tasks(
    search: BuiltSearch, run: RunDirectory, policy: Endpoint, proposer: Endpoint
) -> Json:
    """Runs or resumes a search to its end, and returns its entries in `summary.json`."""
    journal = Journal(run)
    source = TasksForFiles(search, journal)
    # It is read first, so that a run which cannot lend it is refused before the search.
    seed_side = _borrowed_seed_side(search, journal)
    trainer = FileTrainer(search, journal, policy, proposer)
    with contextlib.closing(RunLog(search.config, run)) as log:
        log.rewind(journal.steps)
        _warn_of_small_budget(search)
        # A crash may have come between the last record and its release or its log.
        journal.publish()
        log.catch_up(last_report(journal))
        if source.next():
            run.summary_file.unlink(missing_ok=True)
        label = "Searching" if source.next() else ""
        with Bar(label, search.config.steps, "step", kind=MAIN, done=journal.steps) as bar:

            def advance(report: Report) -> None:
                bar.advance({"training score": report.metrics.get("score/train")})

            run_loop(source, trainer.update, log, evaluate=advance)
        scores = _compare_with_seed(search, journal, policy, seed_side)
        for step, name in ((0, "eval_before"), (journal.steps, "eval_after")):
            if scores[name] is not None:
                log.plot(step, {f"eval/{scores['eval_measure']}": scores[name]})
    return _summary(search, journal, scores)


def last_report(journal: Journal, rollouts: Sequence[Json] = ()) -> Report | None:
    """Returns what is logged of the journal's last step, or None before the first."""
    if not journal.steps:
        return None
    proposals = journal.last["proposals"]
    verdicts = [proposal["verdict"] for proposal in proposals]
    metrics = {
        **journal.last["metrics"],
        **{f"proposals/{verdict}": verdicts.count(verdict) for verdict in VERDICTS},
        **{f"proposals/{verdict}_total": journal.verdicts[verdict] for verdict in VERDICTS},
        **{f"spent/{cost}": journal.spent[cost] for cost in COSTS},
    }
    diffs = [f"{each['verdict']} ({each['reason']})\n{each['diff']}" for each in proposals]
    texts = {"proposals": "\n".join(diffs)} if diffs else {}
    return Report(journal.steps, metrics, texts=texts, rollouts=rollouts)


def _warn_of_small_budget(search: BuiltSearch) -> None:
    config = search.config
    needed = search.recipe.first_cost(config, len(search.tasks.select) * config.search.repeats)
    if 0 < config.search.budget < needed:
        logger.warning(
            "search.budget=%d is too small to search: one proposal takes %d episodes.",
            config.search.budget,
            needed,
        )


def _borrowed_seed_side(search: BuiltSearch, journal: Journal) -> list[Json] | None:
    """Returns the seed's episodes on the sealed tasks from `eval.before_from`, if that is set."""
    if not (search.config.eval.before_from and search.sealed):
        return None
    other = RunDirectory.existing(search.config.eval.before_from)
    summary = read_json(other.summary_file) if exists(other.summary_file) else {}
    free = [*shipped_keys(), *SEARCH_KEYS]
    stored = other.first_evaluation_for(journal.run, free, summary.get("eval_file", ""))
    is_same_seed = other.releases().find("first").files == journal.history.find("first").files
    is_same_reward = stored.get("reward_version") == search.env.eval_version
    if not ("sides" in stored and is_same_seed and is_same_reward):
        raise UserError(
            f"eval.before_from: the run {other.path} is not a search from the same files, with "
            "the same reward. Unset that key."
        )
    return stored["sides"][0]


def _compare_with_seed(
    search: BuiltSearch, journal: Journal, policy: Endpoint, seed_side: list[Json] | None
) -> Json:
    """Compares the final tree with the seed on the sealed tasks, once for each final tree."""
    if not search.sealed:
        return dict(NOT_EVALUATED)
    run = journal.run
    seed = journal.tree(journal.history.find("first"))
    final = journal.tree(journal.history.newest())
    path = run.confirmations / f"{tree_id(final)[:16]}.json"
    if not is_current(run, path, search.env.eval_version):
        count = len(search.sealed)
        logger.info("Comparing the final tree with the seed, on %d sealed tasks.", count)
        trees = [final] if seed_side or final == seed else [seed, final]
        trials = Trials(search.config, policy, search.env)
        episodes = store_pictures(run.path, run_sealed(trials, trees, search.sealed))
        if seed_side and final != seed:
            episodes["sides"].insert(0, seed_side)
        write_json(path, episodes)
    stored = read_json(path)
    return {
        **compare_sides(search.config, stored["sides"][0], stored["sides"][-1]),
        # Each look after the first, as when a run is extended, weakens the seal.
        "eval_looks": len(list(run.confirmations.glob("*.json"))),
        "eval_file": f"evaluations/sealed/{path.name}",
        "eval_spent": stored["spent"],
    }


def _summary(search: BuiltSearch, journal: Journal, scores: Json) -> Json:
    final = journal.history.newest()
    splits = {"train": search.tasks.train, "select": search.tasks.select, "sealed": search.sealed}
    return {
        "recipe": search.config.recipe,
        "steps": journal.steps,
        "stopped_by": journal.limit_reached(search.config) or "steps",
        "proposals": {verdict: journal.verdicts[verdict] for verdict in VERDICTS},
        "spent": {cost: journal.spent[cost] for cost in COSTS},
        **scores,
        "quoted_tasks": quoted_tasks(journal.tree(final), splits),
        "release": final.id,
        "pending": final.pending,
    }
