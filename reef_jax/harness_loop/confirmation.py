"""The one comparison of the final tree with the seed, on tasks that no step has seen."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.records import Task
from reef_jax.core.statistics import student_interval, wilson_interval
from reef_jax.harness_loop.runner import Job, Runner, Tree
from reef_jax.harness_loop.step import cost_of
from reef_jax.harness_loop.traces import Trace, mean_score
from reef_jax.judging.gate import Gate
from reef_jax.tasks.math_answers import mentions_number, read_gold

SHORTEST_TELLING_ANSWER = 8  # Any text may hold "12".


def examine(runner: Runner, trees: Sequence[Tree], tasks: Sequence[Task]) -> Json:
    """Each tree's episodes, with the same random numbers for all, run in a random order."""
    config = runner.config
    draws = [f"confirm {number}" for number in range(config.eval.samples)]
    jobs = [Job(tree, task, draw) for tree in trees for task in tasks for draw in draws]
    order = random.Random(config.seed).sample(range(len(jobs)), len(jobs))
    placed = dict(zip(order, runner([jobs[at] for at in order]), strict=True))
    traces = (placed[at] for at in range(len(jobs)))
    sides = [
        [
            {"gold": task.answer, "episodes": [_stored(next(traces)) for _ in draws]}
            for task in tasks
        ]
        for _ in trees
    ]
    return {"sides": sides, "spent": dict(cost_of(list(placed.values())))}


def _stored(trace: Trace) -> Json:
    return {name: value for name, value in vars(trace).items() if name != "task"}


def report(config: ConfigDict, side: Sequence[Json]) -> Json:
    """Of one tree."""
    means = [mean for task in _passes(config, side) if (mean := mean_score(task)) is not None]
    figures = {"accuracy": float(np.mean(means)), "accuracy_interval": wilson_interval(means)}
    return {"tasks": len(means), "samples": config.eval.samples, **figures}


def _passes(config: ConfigDict, side: Sequence[Json]) -> list[list[float | None]]:
    scores = ([episode["score"] for episode in task["episodes"]] for task in side)
    bar = config.eval.pass_reward
    return [[None if score is None else float(score >= bar) for score in task] for task in scores]


def compare(config: ConfigDict, before: Sequence[Json], after: Sequence[Json]) -> Json:
    """The entries of `summary.json`. An episode without a score drops its partner too."""
    test = Gate("paired")(_passes(config, after), _passes(config, before)).evidence
    summary = {f"eval_{name}": test[name] for name in ("p", "wins", "losses", "ties", "dropped")}
    before, after = _paired(before, after), _paired(after, before)
    old, new = (list(map(mean_score, _passes(config, side))) for side in (before, after))
    summary = {"eval_size": len(before), **_change("eval", old, new), **summary}
    if all(read_gold(task["gold"]) for task in before):
        summary |= _change("anywhere", _anywhere(before), _anywhere(after))
    for when, side in (("before", before), ("after", after)):
        scored = [episode for task in side for episode in task["episodes"]]
        summary[f"reward_{when}"] = float(np.mean([e["score"] for e in scored]))
        summary[f"length_{when}"] = float(np.mean([e["completion_tokens"] for e in scored]))
        summary[f"truncated_{when}"] = float(np.mean([e["end_reason"] == "length" for e in scored]))
    return summary


def _paired(side: Sequence[Json], other: Sequence[Json]) -> list[Json]:
    """The episodes of `side` that have a score, as their partners do."""
    kept = []
    for task, partner in zip(side, other, strict=True):
        pairs = zip(task["episodes"], partner["episodes"], strict=True)
        if episodes := [own for own, its in pairs if None not in (own["score"], its["score"])]:
            kept.append({**task, "episodes": episodes})
    return kept


def _change(prefix: str, old: Any, new: Any) -> Json:
    summary: Json = {}
    for when, scores in (("before", old), ("after", new)):
        summary[f"{prefix}_{when}"] = float(np.mean(scores))
        summary[f"{prefix}_{when}_interval"] = list(wilson_interval(scores))
    gains = np.subtract(new, old)
    low, high = student_interval(gains)
    interval = [max(-1.0, low), min(1.0, high)]
    return summary | {f"{prefix}_gain": float(gains.mean()), f"{prefix}_gain_interval": interval}


def _anywhere(side: Sequence[Json]) -> list[float]:
    """The lenient score, which tells a better answer from a better format."""
    golds = [gold for task in side if (gold := read_gold(task["gold"]))]
    return [
        float(np.mean([mentions_number(episode["answer"], gold) for episode in task["episodes"]]))
        for task, gold in zip(side, golds, strict=True)
    ]


def quoted_tasks(tree: Tree, splits: Mapping[str, Sequence[Task]]) -> dict[str, int]:
    """How many tasks of each split have their question, or a telling answer, in the tree."""

    def plain(text: str) -> str:
        return " ".join(text.casefold().split())

    text = plain(" ".join(tree.values()))

    def is_quoted(task: Task) -> bool:
        answer = plain(task.answer)
        is_telling = len(answer) >= SHORTEST_TELLING_ANSWER
        return plain(task.question) in text or (is_telling and answer in text)

    return {name: sum(map(is_quoted, tasks)) for name, tasks in splits.items()}
