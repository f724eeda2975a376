"""A config's training tasks, and held-out tasks that are never among them."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.columns import Columns
from reef_jax.tasks.sources import Source, read_tasks

logger = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: list[Task]
    held_out: list[Task]


def load_held_out(data: ConfigDict) -> list[Task]:
    """They do not depend on the run's seed, so every run is scored on the same tasks."""
    train = _source(data, data.train, data.train_split)
    source = _source(data, data.eval or data.train, data.eval_split)
    if not (source.is_file and train.is_file and source.path.samefile(train.path)):
        return read_tasks(source, data.eval_size)
    # A file has no splits, so a part of it is set aside.
    return set_aside(read_tasks(source), data.eval_size).held_out


def set_aside(tasks: Sequence[Task], most: int) -> Splits:
    """Holds out up to half of the distinct questions, chosen by hash."""
    distinct = {identity(task): task for task in tasks}
    chosen = sorted(distinct)[: min(most, max(1, len(distinct) // 2))]
    taken = set(chosen)
    rest = [task for task in tasks if identity(task) not in taken]
    return Splits(rest, [distinct[key] for key in chosen])


def load_splits(data: ConfigDict) -> Splits:
    train = read_tasks(_source(data, data.train, data.train_split), data.train_size)
    held_out = load_held_out(data) if data.eval_size else []
    taken = set(map(identity, held_out))
    unseen = [task for task in train if identity(task) not in taken]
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


def identity(task: Task) -> bytes:
    return hashlib.sha256(" ".join(task.question.casefold().split()).encode()).digest()


def fingerprint(tasks: Sequence[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        row = [task.question, task.answer, task.columns]
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return f"{len(tasks)} tasks, sha256 {digest.hexdigest()[:16]}"
