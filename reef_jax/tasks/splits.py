"""A config's training tasks, and held-out tasks that are never among them."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.columns import NESTED_ANSWER, Columns
from reef_jax.tasks.sources import GENERATORS, Source, read_tasks

logger = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: list[Task]
    held_out: list[Task]


def eval_names(data: ConfigDict) -> list[str]:
    """The sets that `data.eval` lists. A path may have a comma of its own."""
    if "," not in data.eval or Source(data.eval).path.exists():
        return [data.eval or data.train]
    names = [name.strip() for name in data.eval.split(",") if name.strip()]
    if not names or len(set(map(set_label, names))) < len(names):
        raise UserError(f"data.eval={data.eval} must list sets whose names differ.")
    return names


def set_label(name: str) -> str:
    return Source(name).path.name.partition(".")[0] if Source(name).is_file else name


def load_other_sets(data: ConfigDict) -> dict[str, list[Task]]:
    """Those after the first in `data.eval`, by label."""
    names = eval_names(data)[1:] if data.eval_size else []
    return {set_label(name): _held_out(data, name) for name in names}


def load_held_out(data: ConfigDict, recorded: str = "") -> list[Task]:
    """The first set of `data.eval`."""
    return _held_out(data, eval_names(data)[0], recorded)


def _held_out(data: ConfigDict, name: str, recorded: str = "") -> list[Task]:
    """They do not depend on the run's seed, so every run is scored on the same tasks.

    `recorded` is the fingerprint of those that a run began with. If they hold repeats, as those of
    an early release may, the run keeps them, since its first score is theirs.
    """
    train = _source(data, data.train, data.train_split)
    source = _source(data, name, data.eval_split)
    if source.has_one_split and train.has_one_split and source.path.samefile(train.path):
        return set_aside(read_tasks(source), data.eval_size).held_out
    found = read_tasks(source, data.eval_size if source.name in GENERATORS else 0)
    listed, distinct = (tasks[: data.eval_size or None] for tasks in (found, _distinct(found)))
    if listed == distinct:
        return distinct
    if recorded == fingerprint(listed):
        logger.warning("This run's held-out tasks repeat, so its intervals are too narrow.")
        return listed
    logger.warning(
        "%s repeats tasks. Each counts once; eval.samples gives it more replies.", source.name
    )
    return distinct


def _distinct(tasks: Sequence[Task]) -> list[Task]:
    """Copies of a task often differ in an id, so other columns count only if it has no answer."""
    first: dict[tuple[bytes, str], Task] = {}
    for task in tasks:
        rest = [task.history, task.answer.strip() or _other_columns(task)]
        first.setdefault((task.identity, json.dumps(rest, sort_keys=True, default=str)), task)
    return list(first.values())


def set_aside(tasks: Sequence[Task], most: int) -> Splits:
    """Holds out up to half of the distinct questions, chosen by hash."""
    distinct = {task.identity: task for task in tasks}
    chosen = sorted(distinct)[: min(most, max(1, len(distinct) // 2))]
    taken = set(chosen)
    rest = [task for task in tasks if task.identity not in taken]
    return Splits(rest, [distinct[key] for key in chosen])


def load_splits(data: ConfigDict, recorded: str = "") -> Splits:
    train = read_tasks(_source(data, data.train, data.train_split), data.train_size)
    held_out = load_held_out(data, recorded) if data.eval_size else []
    sets = (held_out, *load_other_sets(data).values())
    taken = {task.identity for tasks in sets for task in tasks}
    unseen = [task for task in train if task.identity not in taken]
    if not unseen:
        raise UserError(
            f"{data.train} does not have enough distinct questions to keep some for evaluation and "
            "train on the rest. Give data.eval other tasks, or set data.eval_size=0."
        )
    if len(unseen) < len(train):
        logger.info(
            "%d of the %d tasks in %s are held out, and will not be trained on.",
            len(train) - len(unseen),
            len(train),
            data.train,
        )
    return Splits(unseen, held_out)


def _source(data: ConfigDict, name: str, split: str) -> Source:
    return Source(name, split, data.subset, Columns(data.question_column, data.answer_column))


def _other_columns(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task.columns.items() if name not in task.read_from}


def fingerprint(tasks: Sequence[Task]) -> str:
    """Stored runs hold this, so what it takes of a task is a part of format version 1.

    It leaves out what the other columns repeat: a nested answer, and the working before `####`.
    """
    digest = hashlib.sha256()
    for task in tasks:
        answer = "" if NESTED_ANSWER in task.read_from else task.answer.rpartition("####")[2]
        row = [task.question.strip(), answer.strip(), _other_columns(task), *task.history]
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return f"{len(tasks)} tasks, sha256 {digest.hexdigest()[:16]}"
