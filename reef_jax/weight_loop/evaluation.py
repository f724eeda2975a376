"""Scores weights on the held-out tasks, and compares two such scores task by task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Metrics, Prompt, Stream
from reef_jax.core.statistics import paired_interval, pass_at_k, wilson_interval
from reef_jax.model.decoder import Weights
from reef_jax.tasks.math_answers import mentions_number, read_gold
from reef_jax.weight_loop.rollouts import DrawGroups, Group, sampling_settings


@dataclass(frozen=True)
class Evaluation:
    """One plain record per task, with a list entry for each of its replies, as it is stored."""

    tasks: list[dict[str, Any]]
    other_sets: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By label.

    def per_task(self, name: str) -> list[float]:
        """Empty unless every task has the score: "anywhere" needs numeric gold answers."""
        has_score = all(name in task for task in self.tasks)
        return [float(np.mean(task[name])) for task in self.tasks] if has_score else []

    def report(self) -> dict[str, Any]:
        samples = len(self.tasks[0]["passed"])
        rewards = [r for task in self.tasks for r in task["rewards"] if r is not None]
        report: dict[str, Any] = {
            "tasks": len(self.tasks),
            "samples": samples,
            **_estimate("accuracy", self.per_task("passed")),
            **_estimate("anywhere", self.per_task("anywhere")),
            "reward": float(np.mean(rewards)) if rewards else None,
            "unscored": samples * len(self.tasks) - len(rewards),
            "length": float(np.mean(self.per_task("lengths"))),
            "truncated": float(np.mean(self.per_task("truncated"))),
        }
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            chances = [pass_at_k(samples, sum(task["passed"]), k) for task in self.tasks]
            report |= _estimate(f"pass@{k}", chances)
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


def _estimate(name: str, scores: list[float]) -> dict[str, Any]:
    if not scores:
        return {}
    return {name: float(np.mean(scores)), f"{name}_interval": list(wilson_interval(scores))}


def compare(before: Evaluation, after: Evaluation) -> dict[str, Any]:
    """The entries of `summary.json` for the verifier's score and for the lenient one."""
    summary: dict[str, Any] = {"eval_size": len(before.tasks)}
    for prefix, name in (("eval", "passed"), ("anywhere", "anywhere")):
        old, new = before.per_task(name), after.per_task(name)
        if old:
            summary |= _estimate(f"{prefix}_before", old) | _estimate(f"{prefix}_after", new)
            summary[f"{prefix}_gain"] = float(np.mean(new) - np.mean(old))
            summary[f"{prefix}_gain_interval"] = list(paired_interval(old, new))
    for when, evaluation in (("before", before), ("after", after)):
        report = evaluation.report()
        summary |= {f"{name}_{when}": report[name] for name in ("reward", "length", "truncated")}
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
    config: ConfigDict
    prompts: Sequence[Prompt]
    rollouts: DrawGroups
    other_sets: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)

    def __call__(self, weights: Weights) -> Evaluation:
        """Every call uses the same random numbers, so a difference is due to the weights."""
        config = self.config
        settings = replace(sampling_settings(config.sampling), temperature=config.eval.temperature)
        if config.eval.max_new_tokens:
            settings = replace(settings, max_new_tokens=config.eval.max_new_tokens)
        seed = (config.seed, Stream.EVALUATION)

        def score(prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
            groups = self.rollouts(weights, prompts, config.eval.samples, settings, seed)
            return list(map(self._record, groups))

        first = score(self.prompts)
        return Evaluation(first, {label: score(own) for label, own in self.other_sets.items()})

    def _record(self, group: Group) -> dict[str, Any]:
        task, replies = group.prompt.task, group.completions
        record = {
            "question": task.question,
            "answer": task.answer,
            "replies": [reply.text for reply in replies],
            "rewards": group.rewards,
            "passed": [r is not None and r >= self.config.eval.pass_reward for r in group.rewards],
            "lengths": [len(reply.token_ids) for reply in replies],
            "truncated": [reply.finish_reason == "length" for reply in replies],
        }
        if gold := read_gold(task.answer):
            record["anywhere"] = [mentions_number(reply.text, gold) for reply in replies]
        return record
