"""A config's training tasks, and held-out tasks that are never among them."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.tasks.columns import NESTED_ANSWER, Columns
from reef_jax.tasks.sources import Source, read_tasks

logger = logging.getLogger(__name__)


TaskKey = Callable[[Task], bytes]  # Equal for tasks that may not be on two sides of a split.


class Splits(NamedTuple):
    train: list[Task]
    held_out: list[Task]  # The first set of `data.eval`.
    other_sets: dict[str, list[Task]] = {}  # Those after it, by label.
    key: TaskKey | None = None


def _by_question(task: Task) -> bytes:
    return task.identity


def _by_state(task: Task) -> bytes:
    """Copies of a task often differ in an id, so other columns count only if it has no answer."""
    own = {name: task.columns.get(name) for name in ("files", "checker")}
    state = [task.history, own, task.answer.strip() or _other_columns(task)]
    text = json.dumps(state, sort_keys=True, default=str)
    return hashlib.sha256(task.identity + text.encode()).digest()


def _key_for(tasks: Sequence[Task]) -> TaskKey:
    """The question, unless the tasks differ mostly in what the model is not shown."""
    questions = len(set(map(_by_question, tasks)))
    is_hidden = 2 * questions <= len(tasks) and 2 * questions <= len(set(map(_by_state, tasks)))
    return _by_state if is_hidden else _by_question


def eval_names(data: ConfigDict) -> list[str]:
    """The sets that `data.eval` lists. A path may have a comma of its own."""
    if "," not in data.eval or Source(data.eval).path.exists():
        return [data.eval or data.train]
    names = [name.strip() for name in re.split(r",(?![^()]*\))", data.eval) if name.strip()]
    if not names or len(set(map(set_label, names))) < len(names):
        raise UserError(f"data.eval={data.eval} must list sets whose names differ.")
    return names


def set_label(name: str) -> str:
    return Source(name).path.name.partition(".")[0] if Source(name).is_file else name


def load_other_sets(data: ConfigDict) -> dict[str, list[Task]]:
    """Those after the first in `data.eval`, by label."""
    names = eval_names(data)[1:] if data.eval_size else []
    return {set_label(name): _held_out(data, name) for name in names}


def load_held_out(data: ConfigDict) -> list[Task]:
    """The first set of `data.eval`."""
    return _held_out(data, eval_names(data)[0])


def _held_out(
    data: ConfigDict, name: str, recorded: str = "", key: TaskKey | None = None
) -> list[Task]:
    """They do not depend on the run's seed, so every run is scored on the same tasks.

    `recorded` is the fingerprint of those that a run began with. If they hold repeats, as those of
    an early release may, the run keeps them, since its first score is theirs.
    """
    train = _source(data, data.train, data.train_split)
    source = _source(data, name, data.eval_split)
    if source.has_one_split and train.has_one_split and source.is_same(train):
        return set_aside(read_tasks(source), data.eval_size, key).held_out
    found = read_tasks(source, data.eval_size if source.is_generated else 0)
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
    first: dict[bytes, Task] = {}
    for task in tasks:
        first.setdefault(_by_state(task), task)
    return list(first.values())


def set_aside(tasks: Sequence[Task], most: int, key: TaskKey | None = None) -> Splits:
    """Holds out up to half of the distinct tasks, chosen by hash."""
    key = key or _key_for(tasks)
    distinct = {key(task): task for task in tasks}
    chosen = sorted(distinct)[: min(most, max(1, len(distinct) // 2))]
    taken = set(chosen)
    return Splits([t for t in tasks if key(t) not in taken], [distinct[each] for each in chosen])


def load_splits(
    data: ConfigDict, recorded: str = "", key: TaskKey | None = None, *, has_env: bool = False
) -> Splits:
    train = read_tasks(_source(data, data.train, data.train_split), data.train_size)
    held_out = _held_out(data, eval_names(data)[0], recorded, key) if data.eval_size else []
    other_sets = load_other_sets(data)
    unshown = [task for tasks in (held_out, *other_sets.values()) for task in tasks]
    key = key or _key_for([*train, *unshown])
    taken = set(map(key, unshown))
    unseen = [task for task in train if key(task) not in taken]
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
    return Splits(unseen, held_out, other_sets, key)


def _inputs(splits: Splits) -> dict[str, str]:
    others = {f"data.eval {label}": tasks for label, tasks in splits.other_sets.items()}
    named = {"data.train": splits.train, "data.eval": splits.held_out, **others}
    return {key: fingerprint(tasks) for key, tasks in named.items()}


def splits_of_run(
    data: ConfigDict,
    recorded: Mapping[str, str],
    inputs_of: Callable[[Splits], dict[str, str]] = _inputs,
    *,
    has_env: bool = False,
) -> tuple[Splits, dict[str, str]]:
    """With their fingerprints. A run that an early release split by question stays split so."""
    splits = load_splits(data, first := recorded.get("data.eval", ""))
    if first and splits.key is _by_state and not inputs_of(splits).items() <= recorded.items():
        with contextlib.suppress(UserError):
            splits = load_splits(data, first, _by_question)
    return splits, inputs_of(splits)


def _source(data: ConfigDict, name: str, split: str) -> Source:
    columns = Columns(data.question_column, data.answer_column)
    return Source(name, split, data.subset, columns, data.encoding)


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
