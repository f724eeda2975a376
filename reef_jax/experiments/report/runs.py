"""Reads what a report shows of a run, whichever recipe made it and however far it got."""

import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from reef_jax.checkpoints.audit import Audit, audit
from reef_jax.core import plugins
from reef_jax.core.config import flatten
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.mixtures import sources_of
from reef_jax.core.progress import tracked
from reef_jax.core.records import Message
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.core.secrets import masked_config
from reef_jax.experiments.report.keys import settings_read
from reef_jax.experiments.two_loops.schedule import ARMS
from reef_jax.experiments.two_loops.shares import CROSSED_FILE, START, Crossed
from reef_jax.judging.intervals import mean_interval
from reef_jax.recipes import stored_changes
from reef_jax.rollouts.evaluation import Evaluation, Scoring, held_out_rewards
from reef_jax.rollouts.stored_evaluations import reward_texts, sealed_evaluations
from reef_jax.rollouts.transcripts import (
    conversation_of,
    first_label,
    read_evaluations,
    read_summary,
)
from reef_jax.store.files import exists, read_json
from reef_jax.store.metrics import read_metrics, read_rollouts, rollout_files
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import diff, open_tree

BY_SEED = ("seed", "eval.before_from")  # The keys in which runs of one group may differ.
SHUFFLED = "rollout.shuffle_rewards"
SCORING_A_SOURCE = ("reward", "reward_weights", "eval_reward")  # Settings in a mixture.
IN_LAYER = re.compile(r"layers\.(\d+)\.(?:\w*attn\.|mlp\.)?(\w+)")


class ShownReply(NamedTuple):
    """A held-out task with its first rollout."""

    question: str
    gold: str
    text: str
    score: float  # The mean over the task's scored replies. NaN if there is none.
    messages: Sequence[Message]

    @property
    def opening(self) -> int:
        """How many messages come before the first of the assistant's."""
        roles = [message["role"] for message in self.messages]
        return roles.index("assistant") if "assistant" in roles else len(roles)


Side = Sequence[ShownReply]  # One evaluation of one set.


class Point(NamedTuple):
    """A point on a curve."""

    rollouts: float
    score: float
    step: int | None = None  # A comparison's rounds end at other steps in each arm.
    band: Sequence[float] | None = None  # The ends of a held-out score's 95% interval.


class HeldOutSet(NamedTuple):
    """A run's scores on one set of held-out tasks."""

    label: str
    curve: list[Point]
    sides: list[Side]  # Before and after, or nothing.
    is_accuracy: bool  # Otherwise its scores are mean rewards.


@dataclass(frozen=True)
class Run:
    """One run, as a report shows it."""

    name: str
    group: str  # Runs that differ only by their seed share it.
    path: Any
    seed: int
    summary: Json  # Empty until it has finished.
    audit: Audit | None
    verdict: str  # The audit's headline, or why there is none.
    diff: str
    sets: list[HeldOutSet]
    curves: dict[str, list[Point]]  # By the metric's name.
    settings: Json  # The keys that it reads, flat.
    rollouts: Sequence[Json]  # One group of its last step.
    scored_by: str  # Equal for runs whose held-out scores mean the same.
    trial: str  # Equal for runs that differ at most by their seed and by shuffled rewards.
    crossed: Crossed  # Empty, but for the frozen arm of a finished comparison.

    @property
    def training(self) -> list[Point]:
        """The score of each training batch."""
        return self.curves.get("reward/mean") or self.curves.get("score/train", [])

    @property
    def is_control(self) -> bool:
        return bool(self.settings.get(SHUFFLED))

    def change_by_layer(self) -> dict[tuple[str, int], float]:
        """Returns the norm of each module's change, by layer. Layer -1 is outside the layers."""
        squares: dict[tuple[str, int], float] = defaultdict(float)
        for tensor in self.audit.tensors if self.audit else ():
            found = IN_LAYER.search(tensor.name)
            place = (found[2], int(found[1])) if found else (tensor.name.split(".")[-2], -1)
            squares[place] += tensor.change_norm**2
        return {place: math.sqrt(square) for place, square in squares.items()}


def read_runs(folders: Sequence[str | Path]) -> list[Run]:
    """Reads the runs, and groups those that differ only by seed. A comparison gives its arms."""
    found: list[RunDirectory] = []
    for run in map(RunDirectory.existing, folders):
        if run.config().experiment == "two_loops":
            arms = [RunDirectory(run.path / arm) for arm in ARMS]
            found += [arm for arm in arms if arm.config_file.exists()]
        else:
            found.append(run)
    distinct = {PurePosixPath(str(run.path)): run for run in found}
    if not distinct:
        raise UserError("No arm has started yet, so there is nothing to report.")
    root = os.path.commonpath([path.parent for path in distinct])
    groups: dict[tuple[str, str, bool], str] = {}
    runs = []
    for path, run in tracked(distinct.items(), "Reading and auditing", "run"):
        read = _read(run, path.relative_to(root).as_posix())
        label = without_seed(path.name)
        key = (label, read.trial, read.is_control)
        groups.setdefault(key, read.name if label in groups.values() else label)
        runs.append(replace(read, group=groups[key]))
    return runs


def without_seed(folder_name: str) -> str:
    """The name of a run's folder, less the seed that a sweep puts at its end."""
    return re.sub(r"-seed\d+$", "", folder_name)


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.group].append(run)
    return dict(groups)


def sets_of(runs: Sequence[Run]) -> dict[str, list[HeldOutSet]]:
    """Each held-out set of these runs by its label, as each run that has it scored it."""
    sets = defaultdict(list)
    for run in runs:
        for own in run.sets:
            sets[own.label].append(own)
    return dict(sets)


def _read(run: RunDirectory, name: str) -> Run:
    config = run.config()
    history = run.releases()
    summary = read_summary(run)
    try:
        first = history.find("first")
        is_search = stored_changes(run) == "files" or "arm" in summary
        last = history.newest() if is_search else history.find("head")
        changes = diff(*(open_tree(run.files, release.files) for release in (first, last)))
        moved = audit(run.weights, first, last)
        verdict = moved.headline()
        if last.pending:
            verdict += " The last release waits for review."
    except (RunError, UserError) as error:
        moved = None
        verdict = f"No audit was possible: {error}"
        changes = ""
    lines = _metrics(run)
    receipts = {r.step: len(r.receipts) for r in history.all() if r.operation == "training"}
    spent = dict(zip([line["step"] for line in lines], _rollouts(lines, receipts), strict=True))
    evaluations = read_evaluations(run)
    scored_by = _scored_by(run, max((each.reward_version for _, each in evaluations), default=""))
    shared = flatten(masked_config(config)) | dict.fromkeys((*BY_SEED, SHUFFLED))
    return Run(
        name=name,
        group=name,
        path=run.path,
        seed=config.seed,
        summary=summary,
        audit=moved,
        verdict=verdict,
        diff=changes,
        sets=_sets(run, summary, evaluations, spent),
        curves=_curves(lines, spent),
        settings=settings_read(run),
        rollouts=_last_group(run),
        scored_by=scored_by,
        trial=json.dumps([shared, run.recorded(), scored_by]),
        crossed=_crossed(run) if summary.get("arm") == START else {},
    )


def _crossed(arm: RunDirectory) -> Crossed:
    path = arm.path.parent / CROSSED_FILE
    return read_json(path)["scores"] if exists(path) else {}


def _sets(
    run: RunDirectory,
    summary: Json,
    evaluations: Sequence[tuple[int, Evaluation]],
    spent: Mapping[int, float],
) -> list[HeldOutSet]:
    if not evaluations:
        return []
    first = first_label(run)
    by_label = defaultdict(list)
    for step, evaluation in evaluations:
        for label, own in {first: evaluation, **evaluation.others()}.items():
            by_label[label].append((step, own))
    # A run that stopped while a new reward scored it again has no pair to compare.
    is_comparable = len({each.reward_version for _, each in evaluations}) == 1
    sets = [_set(label, own, spent, is_comparable) for label, own in by_label.items()]
    sets[0] = _by_round(sets[0], summary)
    other = summary.get("other") or {}
    if others := sealed_evaluations(run, other):
        ends = list(zip((0, summary["steps"]), others, strict=True))
        label = f"other family: {run.config().two_loops.other}"
        sets.append(_by_round(_set(label, ends, spent, True), other))
    return sets


def _by_round(own: HeldOutSet, summary: Json) -> HeldOutSet:
    """Gives the set a point for each round, if the summary is that of a comparison's arm."""
    measure = "accuracy" if own.is_accuracy else "reward"
    curve = [
        Point(each["rollouts"], each[measure], band=each.get(f"{measure}_interval"))
        for each in summary.get("curve", ())
    ]
    return own._replace(curve=curve or own.curve)


def _set(
    label: str,
    evaluations: Sequence[tuple[int, Evaluation]],
    spent: Mapping[int, float],
    is_comparable: bool,
) -> HeldOutSet:
    curve = []
    for step, each in evaluations:
        scores = [score for score in each.task_scores() if not math.isnan(score)]
        band = mean_interval(scores) if scores else None
        curve.append(Point(spent.get(step, 0), mean_of_known(scores), step, band))
    ends = [evaluations[0], evaluations[-1]] if is_comparable and len(evaluations) > 1 else []
    is_accuracy = all(each.is_accuracy for _, each in evaluations)
    return HeldOutSet(label, curve, [_shown(each) for _, each in ends], is_accuracy)


def _curves(lines: Sequence[Json], spent: Mapping[int, float]) -> dict[str, list[Point]]:
    curves = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if isinstance(value, int | float):
                curves[name].append(Point(spent[line["step"]], value, line["step"]))
    return dict(curves)


def _last_group(run: RunDirectory) -> list[Json]:
    files = rollout_files(run.rollouts)
    rows = read_rollouts(files[max(files)]) if files else []
    return [row for row in rows if not row.get("group")]


def mean_score(side: Side) -> float:
    return mean_of_known([reply.score for reply in side])


def mean_of_known(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def _metrics(run: RunDirectory) -> list[Json]:
    lines = read_metrics(run.metrics_file)
    return [line for line in lines if line.get("scenario", DEFAULT_SCENARIO) == DEFAULT_SCENARIO]


def _rollouts(lines: Sequence[Json], receipts: Mapping[int, int]) -> list[float]:
    """Counts the rollouts up to each step. A server's are the records that it learned from."""

    def after(before: float, line: Json) -> float:
        if (total := line.get("spent/rollouts", line.get("spent/episodes"))) is not None:
            return total
        if line.get("length/mean") and "tokens/sampled" in line:
            return before + round(line["tokens/sampled"] / line["length/mean"])
        return before + receipts.get(line["step"], 0)

    return list(itertools.accumulate(lines, after, initial=0.0))[1:]


def _shown(evaluation: Evaluation) -> list[ShownReply]:
    return [
        ShownReply(
            task["question"], task["answer"], task["replies"][0], score, conversation_of(task, 0)
        )
        for task, score in zip(evaluation.tasks, evaluation.task_scores(), strict=True)
    ]


def _scored_by(run: RunDirectory, version: str) -> str:
    """Returns all that decides what a held-out score means. A plug-in counts by its text."""
    config = run.config()
    references = [*plugins.members(held_out_rewards(config)), config.env]
    names = [each.rpartition(":")[2] for each in references]
    of_sources = {
        name: [own.get(key) for key in SCORING_A_SOURCE]
        for name, own in sources_of(config.data).items()
        if any(map(own.get, SCORING_A_SOURCE))
    }
    return json.dumps(
        [
            names,
            of_sources,
            version or reward_texts(run),
            () if config.eval.reward else config.reward_weights,
            Scoring.from_config(config).pass_reward,
            masked_config(config.judge) if "judge" in names else None,
            config.rollout.max_turns if config.env else None,
        ]
    )
