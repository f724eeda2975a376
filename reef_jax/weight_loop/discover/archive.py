"""The solutions found so far, and PUCT's choice of those to build on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class State:
    id: str
    value: float  # Higher is better.
    ancestors: Sequence[str] = ()  # Nearest first. A seed has none.
    key: str = ""  # Equal for duplicates.
    solution: str = ""
    output: str = ""  # The end of what its program printed.
    summary: str = ""


class Visit(NamedTuple):
    parent: State
    child: State | None  # None for an invalid rollout.


class Ranking(NamedTuple):
    scale: float
    prior: np.ndarray
    scores: np.ndarray


@dataclass
class Archive:
    states: list[State]  # Oldest first.
    visits: dict[str, int] = field(default_factory=dict)
    best_child: dict[str, float] = field(default_factory=dict)
    total_visits: int = 0

    @property
    def best(self) -> State:
        return max(self.states, key=lambda state: state.value)

    def ranking(self, exploration: float) -> Ranking:
        states, count = self.states, len(self.states)
        values = np.array([state.value for state in states])
        found = [state.value for state in states if state.ancestors] or values
        scale = max(float(np.ptp(found)), 1e-6)
        ranks = np.argsort(np.argsort(-values, kind="stable"))
        prior = (count - ranks) / (count * (count + 1) / 2)
        worth = np.array([self.best_child.get(state.id, state.value) for state in states])
        visits = np.array([self.visits.get(state.id, 0) for state in states])
        bonus = exploration * scale * prior * np.sqrt(1 + self.total_visits) / (1 + visits)
        return Ranking(scale, prior, worth + bonus)

    def pick(self, count: int, exploration: float) -> list[State]:
        """No two of one line, so there may be fewer."""
        scores, picked = self.ranking(exploration).scores, list[State]()
        ranked = sorted(zip(scores, self.states, strict=True), key=lambda x: (-x[0], -x[1].value))
        for _, state in ranked:
            is_kin = any(state.id in p.ancestors or p.id in state.ancestors for p in picked)
            picked += [state] * (not is_kin and len(picked) < count)
        return picked

    def update(self, visits: Sequence[Visit], *, children: int, capacity: int) -> None:
        keys = {state.key for state in self.states}
        for parent, child in visits:
            self.total_visits += 1
            for name in (parent.id, *parent.ancestors):
                self.visits[name] = self.visits.get(name, 0) + 1
            if child:
                self.best_child[parent.id] = max(
                    child.value, self.best_child.get(parent.id, -np.inf)
                )
                self.states += [child] * (child.key not in keys)
                keys.add(child.key)
        seeds = [state for state in self.states if not state.ancestors]
        families: dict[str, list[State]] = {}
        kept: list[State] = []
        for state in sorted((s for s in self.states if s.ancestors), key=lambda s: -s.value):
            (family := families.setdefault(state.ancestors[0], [])).append(state)
            kept += [state] * (len(family) <= children)
        # The best child stays even if the seeds alone fill the archive.
        survivors = {state.id for state in (*seeds, *kept[: max(1, capacity - len(seeds))])}
        self.states = [state for state in self.states if state.id in survivors]
