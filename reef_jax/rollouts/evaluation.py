"""Turns trajectories into figures, and compares two sets of them task by task.

An unscored rollout is never a 0: it is left out, and in a comparison so is its partner. Intervals
are at 95%, over tasks.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.records import (
    Metrics,
    Prompt,
    SamplingSettings,
    Stream,
    Task,
    Trajectory,
    sampling_settings,
)
from reef_jax.judging.gate import Gate
from reef_jax.rollouts.rollout import Job, Rollouts, Runner, Tree
from reef_jax.tasks.math_answers import mentions_number, read_gold

if TYPE_CHECKING:
    from reef_jax.model.policy import Weights

SHORTEST_TELLING_ANSWER = 8  # Any text may hold "12".
# What is stored of each of a search's episodes on the sealed tasks.
STORED = (
    "prompt",
    "answer",
    "feedback",
    "skills_read",
    "end_reason",
    "calls",
    "prompt_tokens",
    "completion_tokens",
)


Z_95 = 1.959964


BOOTSTRAP_DRAWS = 4000


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's interval for the mean. It errs on the wide side for scores other than 0 and 1."""
    count, mean = len(scores), float(np.mean(scores))
    pull = Z_95**2 / count
    centre = (mean + pull / 2) / (1 + pull)
    half_width = Z_95 * math.sqrt((mean * (1 - mean) + pull / 4) / count) / (1 + pull)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """A percentile bootstrap, over tasks, of the mean of `after - before`."""
    gains = np.subtract(after, before, dtype=np.float64)
    random = np.random.default_rng(0)
    means = [random.choice(gains, len(gains)).mean() for _ in range(BOOTSTRAP_DRAWS)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def student_interval(gains: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean, give or take t(0.975, n - 1) standard errors."""
    from scipy.special import stdtrit  # Late, since every command would wait for it.

    count, mean = len(gains), float(np.mean(gains))
    if count < 2:
        return -math.inf, math.inf
    half_width = float(stdtrit(count - 1, 0.975) * np.std(gains, ddof=1)) / math.sqrt(count)
    return mean - half_width, mean + half_width


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of a task's samples include a pass (arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


@dataclass(frozen=True)
class Evaluation:
    """One plain record per task, with a list entry for each of its rollouts, as it is stored."""

    tasks: list[Json]
    other_sets: dict[str, list[Json]] = field(default_factory=dict)  # By label.

    def scored(self, partner: "Evaluation | None" = None) -> "Evaluation":
        """Only the rollouts that have a score, as their partners do."""
        kept = []
        for task, other in zip(self.tasks, (partner or self).tasks, strict=True):
            has_score = [
                None not in pair for pair in zip(task["rewards"], other["rewards"], strict=True)
            ]
            lists = {
                k: list(itertools.compress(v, has_score))
                for k, v in task.items()
                if isinstance(v, list)
            }
            kept += [task | lists] * any(has_score)
        return Evaluation(kept)

    def per_task(self, name: str) -> list[float]:
        """Empty unless every task has the score: "anywhere" needs numeric gold answers."""
        has_score = all(name in task for task in self.tasks)
        return [float(np.mean(task[name])) for task in self.tasks] if has_score else []

    def mean(self, name: str) -> float | None:
        values = [value for task in self.tasks for value in task[name]]
        return float(np.mean(values)) if values else None

    def report(self) -> Json:
        samples, scored = len(self.tasks[0]["passed"]), self.scored()
        report: Json = {
            "tasks": len(scored.tasks),
            "samples": samples,
            **_estimate("accuracy", scored.per_task("passed")),
            **(
                _estimate("anywhere", anywhere) if (anywhere := scored.per_task("anywhere")) else {}
            ),
            "reward": scored.mean("rewards"),
            "unscored": sum(task["rewards"].count(None) for task in self.tasks),
            "length": self.mean("lengths"),
            "truncated": self.mean("truncated"),
        }
        passes = [task["passed"] for task in scored.tasks]
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            report |= _estimate(
                f"pass@{k}", [pass_at_k(len(p), sum(p), min(k, len(p))) for p in passes]
            )
        others = {label: Evaluation(tasks).report() for label, tasks in self.other_sets.items()}
        return report | ({"other_sets": others} if others else {})

    def metrics(self) -> Metrics:
        report = self.report()
        others = {f"eval/{label}": own for label, own in report.get("other_sets", {}).items()}
        return {
            f"{prefix}/{name}": value
            for prefix, own in {"eval": report, **others}.items()
            for name, value in own.items()
            if isinstance(value, float)
        }


def evaluate(groups: Iterable[Sequence[Trajectory]], pass_reward: float) -> Evaluation:
    """Each group holds the rollouts of one task."""

    def record(group: Sequence[Trajectory]) -> Json:
        task, replies = (
            group[0].task or Task(group[0].prompt),
            [t.response or t.answer for t in group],
        )
        gold = read_gold(task.answer)
        return {
            "question": task.question,
            "answer": task.answer,
            "replies": replies,
            "rewards": [each.reward for each in group],
            "passed": [each.reward is not None and each.reward >= pass_reward for each in group],
            "lengths": [each.completion_tokens for each in group],
            "truncated": [each.is_truncated for each in group],
            # The lenient score, which tells a better answer from a better format.
            **({"anywhere": [mentions_number(reply, gold) for reply in replies]} if gold else {}),
        }

    return Evaluation(list(map(record, groups)))


def _estimate(name: str, scores: list[float]) -> Json:
    if not scores:
        return {name: None}
    return {name: float(np.mean(scores)), f"{name}_interval": list(wilson_interval(scores))}


def compare(before: Evaluation, after: Evaluation, *, is_bootstrapped: bool = True) -> Json:
    """The entries of `summary.json`. A gain's interval is by the bootstrap, or else Student's."""
    total = sum(len(task["rewards"]) for task in before.tasks)
    before, after = before.scored(after), after.scored(before)
    summary: Json = {"eval_size": len(before.tasks), "eval_before": None, "eval_after": None}
    summary["eval_dropped"] = total - sum(len(task["rewards"]) for task in before.tasks)
    for prefix, name in (("eval", "passed"), ("anywhere", "anywhere")):
        if old := before.per_task(name):
            gains = np.subtract(new := after.per_task(name), old)
            interval = paired_interval(old, new) if is_bootstrapped else student_interval(gains)
            summary |= _estimate(f"{prefix}_before", old) | _estimate(f"{prefix}_after", new)
            summary[f"{prefix}_gain"] = float(gains.mean())
            summary[f"{prefix}_gain_interval"] = np.clip(interval, -1, 1).tolist()
    for when, side in (("before", before), ("after", after)):
        names = {"reward": "rewards", "length": "lengths", "truncated": "truncated"}
        summary |= {f"{name}_{when}": side.mean(stored) for name, stored in names.items()}
    if before.tasks:
        test = Gate("paired")(
            *([task["passed"] for task in side.tasks] for side in (after, before))
        )
        summary |= {f"eval_{name}": test.evidence[name] for name in ("p", "wins", "losses", "ties")}
    return summary


def compare_sets(first_label: str, before: Evaluation, after: Evaluation) -> dict[str, Any]:
    """`compare` for the first set; and if there are several, each under `evals`."""
    summary = compare(before, after)
    others = {
        label: compare(Evaluation(tasks), Evaluation(after.other_sets[label]))
        for label, tasks in before.other_sets.items()
    }
    evals = {
        label: {name.removeprefix("eval_"): value for name, value in own.items()}
        for label, own in {first_label: summary, **others}.items()
    }
    return summary | ({"evals": evals} if others else {})


@dataclass(frozen=True)
class Evaluator:
    """Scores weights. Every call uses the same random numbers, so a difference is due to them."""

    config: ConfigDict
    prompts: Sequence[Prompt]
    rollouts: Rollouts
    other_sets: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)

    def __call__(self, weights: Weights) -> Evaluation:
        config, seed = self.config, (self.config.seed, Stream.EVALUATION)
        settings = evaluation_settings(config)

        def score(prompts: Sequence[Prompt]) -> list[Json]:
            groups = self.rollouts(weights, prompts, config.eval.samples, settings, seed)
            return evaluate((group.trajectories for group in groups), config.eval.pass_reward).tasks

        first = score(self.prompts)
        return Evaluation(first, {label: score(own) for label, own in self.other_sets.items()})


def evaluation_settings(config: ConfigDict) -> SamplingSettings:
    limit = config.eval.max_new_tokens or config.sampling.max_new_tokens
    return replace(
        sampling_settings(config.sampling),
        temperature=config.eval.temperature,
        max_new_tokens=limit,
    )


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


def _stored(trajectory: Trajectory) -> Json:
    own = {"score": trajectory.reward, "messages": trajectory.messages[trajectory.opening :]}
    return own | {name: getattr(trajectory, name) for name in STORED}


def evaluate_side(config: ConfigDict, side: Sequence[Json]) -> Evaluation:
    """Of one tree, from what `examine` gave."""

    def trajectory(gold: str, stored: Json) -> Trajectory:
        kept = {name: stored[name] for name in STORED}
        return Trajectory(reward=stored["score"], task=Task(stored["prompt"], gold), **kept)

    groups = ([trajectory(task["gold"], each) for each in task["episodes"]] for task in side)
    return evaluate(groups, config.eval.pass_reward)


def compare_sides(config: ConfigDict, before: Sequence[Json], after: Sequence[Json]) -> Json:
    return compare(
        evaluate_side(config, before), evaluate_side(config, after), is_bootstrapped=False
    )


def cost_of(traces: Sequence[Trajectory]) -> Counter[str]:
    return Counter(
        episodes=len(traces),
        dropped_episodes=sum(trace.end_reason == "fault" for trace in traces),
        policy_calls=sum(trace.calls for trace in traces),
        policy_prompt_tokens=sum(trace.prompt_tokens for trace in traces),
        policy_completion_tokens=sum(trace.completion_tokens for trace in traces),
    )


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
