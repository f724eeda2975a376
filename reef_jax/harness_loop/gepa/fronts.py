"""Which candidates are best at something, and which of them becomes the next parent."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reef_jax.harness_loop.traces import mean_score

EPSILON, TOP = 0.1, 5


@dataclass
class Candidate:
    tree: dict[str, str]  # As `Step.keep` gives it.
    parents: list[int]
    scores: list[list[float | None]]  # [selection task][repeat]
    cursor: int = 0  # The component to rewrite next.
    episodes_before: int = 0

    @property
    def by_task(self) -> list[float | None]:
        return list(map(mean_score, self.scores))

    @property
    def mean(self) -> float:
        return mean_score(self.by_task) or 0.0


def best(candidates: Sequence[Candidate]) -> int:
    """The earliest of equals."""
    return max(range(len(candidates)), key=lambda at: candidates[at].mean)


def fronts(candidates: Sequence[Candidate]) -> list[list[int]]:
    """For each task, the candidates that reach its best score."""
    columns = zip(*(candidate.by_task for candidate in candidates), strict=True)
    return [
        [
            at
            for at, s in enumerate(column)
            if s is not None and not any(_beats(o, s) for o in column)
        ]
        for column in columns
    ]


def _beats(other: float | None, score: float) -> bool:
    return other is not None and other > score


def pruned(candidates: Sequence[Candidate], task_fronts: list[list[int]]) -> list[list[int]]:
    """Drops each candidate, the weakest first, whose every front another survivor also holds."""
    members = dict.fromkeys(at for front in task_fronts for at in front)
    for weak in sorted(members, key=lambda at: candidates[at].mean):
        if all(len(front) > 1 for front in task_fronts if weak in front):
            task_fronts = [[at for at in front if at != weak] for front in task_fronts]
    return task_fronts


def choose_parent(candidates: Sequence[Candidate], rule: str, draws: random.Random) -> int:
    if rule == "epsilon_greedy" and draws.random() < EPSILON:
        return draws.randrange(len(candidates))
    task_fronts = fronts(candidates)
    if rule == "top_pareto":
        top = sorted(range(len(candidates)), key=lambda at: -candidates[at].mean)[:TOP]
        task_fronts = [[at for at in front if at in top] for front in task_fronts]
    if rule in ("best", "epsilon_greedy") or not any(task_fronts):
        return best(candidates)
    held = Counter(at for front in pruned(candidates, task_fronts) for at in front)
    return draws.choice(list(held.elements()))
