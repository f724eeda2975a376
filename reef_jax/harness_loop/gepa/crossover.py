"""GEPA's merge: two lines that improved different texts give a child with both, at no call."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from reef_jax.harness_loop.gepa.fronts import Candidate, fronts, pruned

DRAWS, TEST_SIZE, FROM_EACH_SIDE = 10, 5, 2


class Merge(NamedTuple):
    first: int
    second: int
    ancestor: int
    tree: dict[str, str]


def find_merge(
    candidates: Sequence[Candidate], tried: Sequence[Merge], draws: random.Random
) -> Merge | None:
    survivors = sorted({at for front in pruned(candidates, fronts(candidates)) for at in front})
    if len(survivors) < 2 or len(candidates) < 3:
        return None
    for _ in range(DRAWS * DRAWS):
        first, second = sorted(draws.sample(survivors, 2))
        if not (ancestors := _useful_ancestors(candidates, first, second, tried)):
            continue
        weights = [max(0.0, candidates[at].mean) for at in ancestors]
        [ancestor] = draws.choices(ancestors, weights if any(weights) else None)
        one, other = candidates[first], candidates[second]
        merge = Merge(first, second, ancestor, combine(candidates[ancestor], one, other, draws))
        is_new = all((m.first, m.second, m.tree) != (first, second, merge.tree) for m in tried)
        if is_new and len(_shared_tasks(one, other)) >= TEST_SIZE:
            return merge
    return None


def _useful_ancestors(
    candidates: Sequence[Candidate], first: int, second: int, tried: Sequence[Merge]
) -> list[int]:
    lines = _ancestors(candidates, first), _ancestors(candidates, second)
    if first in lines[1]:
        return []
    one, other = candidates[first], candidates[second]

    def is_useful(at: int) -> bool:
        texts = (
            (old, one.tree.get(p), other.tree.get(p)) for p, old in candidates[at].tree.items()
        )
        return (
            all(merge[:3] != (first, second, at) for merge in tried)
            and candidates[at].mean <= min(one.mean, other.mean)
            and any((a == old) != (b == old) for old, a, b in texts)
        )

    return list(filter(is_useful, sorted(lines[0] & lines[1])))


def _ancestors(candidates: Sequence[Candidate], child: int) -> set[int]:
    found = set(candidates[child].parents)
    for at in reversed(range(child)):  # Parents come before their children.
        found.update(candidates[at].parents if at in found else ())
    return found


def combine(
    ancestor: Candidate, one: Candidate, other: Candidate, draws: random.Random
) -> dict[str, str]:
    def chosen(path: str) -> Candidate:
        if other.tree[path] in (one.tree[path], ancestor.tree[path]):
            return one
        if one.tree[path] == ancestor.tree[path]:
            return other
        if one.mean == other.mean:
            return draws.choice([one, other])
        return one if one.mean > other.mean else other

    return {path: chosen(path).tree[path] for path in ancestor.tree}


def telling_tasks(one: Candidate, other: Candidate, draws: random.Random) -> list[int]:
    """Those to test the child on: some where each parent is better, then ties, then any."""
    gaps, chosen = _shared_tasks(one, other), list[int]()
    for sign in (1, -1, 0):
        side = [task for task, gap in gaps.items() if (gap > 0) - (gap < 0) == sign]
        chosen += draws.sample(side, min(len(side), FROM_EACH_SIDE, TEST_SIZE - len(chosen)))
    rest = [task for task in gaps if task not in chosen]
    return chosen + draws.sample(rest, TEST_SIZE - len(chosen))


def _shared_tasks(one: Candidate, other: Candidate) -> dict[int, float]:
    pairs = enumerate(zip(one.by_task, other.by_task, strict=True))
    return {task: a - b for task, (a, b) in pairs if a is not None and b is not None}
