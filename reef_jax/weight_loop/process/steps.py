"""Splits a reply into steps, and turns their scores into advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics, Task
from reef_jax.learning.advantages import (
    Advantage,
    group_advantages,
    process_advantages,
    stepwise_advantages,
)
from reef_jax.sampling.sampler import Decode
from reef_jax.weight_loop.rollouts import Group


class Solution(NamedTuple):
    task: Task
    steps: Sequence[str]


# Each step's score, from -1 to 1, given only what came before it. None if it could not be scored.
StepScorer = Callable[[Sequence[Solution]], Sequence[Sequence[float | None]]]


class ScoredSteps(NamedTuple):
    scores: Sequence[float]
    ends: Sequence[int]


def step_ends(token_ids: Sequence[int], decode: Decode) -> list[int]:
    """At each token that holds a line break. A blank step joins its neighbour."""
    ends: list[int] = []
    start = 0
    for at, token in enumerate(token_ids):
        if at == len(token_ids) - 1 or "\n" in decode([token]):
            if decode(token_ids[start : at + 1]).strip():
                ends.append(at)
            elif ends:
                ends[-1] = at
            start = at + 1
    return ends or [len(token_ids) - 1]


@dataclass(frozen=True)
class Process:
    config: ConfigDict
    scorer: StepScorer
    decode: Decode

    def advantages(
        self, groups: Sequence[Group], outcomes: Sequence[Sequence[float | None]]
    ) -> tuple[list[list[Advantage]], Metrics]:
        replies = [(g.prompt.task, c.token_ids) for g in groups for c in g.completions]
        ends = [step_ends(tokens, self.decode) for _, tokens in replies]
        solutions = [
            Solution(task, [self.decode(part.tolist()).strip() for part in _parts(tokens, own)])
            for (task, tokens), own in zip(replies, ends, strict=True)
        ]
        scored = [
            None if None in scores else ScoredSteps([score or 0.0 for score in scores], own)
            for scores, own in zip(self.scorer(solutions), ends, strict=True)
        ]
        metrics = self._drift(scored, [reward for group in groups for reward in group.rewards])
        remaining = iter(scored)
        return [self._of_group([next(remaining) for _ in own], own) for own in outcomes], metrics

    def _of_group(
        self, scored: Sequence[ScoredSteps | None], outcomes: Sequence[float | None]
    ) -> list[Advantage]:
        mode, found = self.config.process.mode, list[Advantage]([None] * len(scored))
        usable = {
            at: (steps, outcome)
            for at, (steps, outcome) in enumerate(zip(scored, outcomes, strict=True))
            if steps and outcome is not None
        }
        if not usable:
            return found
        scores, ends = zip(*(steps for steps, _ in usable.values()), strict=True)
        rewards, width = [outcome for _, outcome in usable.values()], max(e[-1] for e in ends) + 1
        if mode == "process":
            rows = process_advantages(scores, ends, width)
        elif mode == "stepwise":
            rows = stepwise_advantages(scores, rewards, ends, width)
        else:
            bonus = self.config.process.coef * np.array(list(map(np.mean, scores)))
            totals = (rewards + bonus * (mode == "blended")).tolist()
            blended = group_advantages(totals, normalize_std=self.config.rollout.normalize_std)
            rows = np.repeat(blended[:, None], width, axis=1)
        for at, row, own in zip(usable, rows, ends, strict=True):
            found[at] = row[: own[-1] + 1].tolist()
        return found

    def _drift(
        self, scored: Sequence[ScoredSteps | None], outcomes: Sequence[float | None]
    ) -> Metrics:
        """A policy that games its scorer raises `score_when_wrong`, or pads its replies' steps."""
        pairs = [
            (steps.scores, outcome >= self.config.eval.pass_reward)
            for steps, outcome in zip(scored, outcomes, strict=True)
            if steps and outcome is not None
        ]
        columns: dict[str, list] = {
            "steps": [len(scores) for scores, _ in pairs],
            "score": [np.mean(scores) for scores, _ in pairs],
            "score_when_right": [np.mean(scores) for scores, is_right in pairs if is_right],
            "score_when_wrong": [np.mean(scores) for scores, is_right in pairs if not is_right],
            "agreement": [(min(scores) >= 0) == is_right for scores, is_right in pairs],
            "approval_gap": [float(min(scores) >= 0) - is_right for scores, is_right in pairs],
        }
        means = {f"process/{name}": float(np.mean(v)) for name, v in columns.items() if v}
        return means | {"process/unscored": sum(steps is None for steps in scored)}


def _parts(token_ids: Sequence[int], ends: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.array(token_ids), np.array(ends[:-1], int) + 1)
