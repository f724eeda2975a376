"""The figures of a report, with the seeds of one config in one row.

Intervals are over tasks, each averaged over the seeds. They leave out the spread between seeds.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reef_jax.core.statistics import student_interval
from reef_jax.experiments.report.runs import Reply, Run, accuracy

NONE = "-"


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "\n".join([f"{self.title}\n", *(f"| {' | '.join(cells)} |" for cells in lines)])


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    return {r.group: [other for other in runs if other.group == r.group] for r in runs}


def tables(runs: Sequence[Run]) -> list[Table]:
    """Without the columns and the tables that these runs leave empty."""
    groups = grouped(runs)
    pairs = [
        {
            "Runs": f"{second} - {first}",
            "Difference in points": _between(groups[first], groups[second]),
        }
        for first, second in itertools.combinations(groups, 2)
    ]
    found = {
        "Held-out accuracy": [{"Runs": name} | _scores(own) for name, own in groups.items()],
        "One against another": [pair for pair in pairs if NONE not in pair.values()],
        "Spent by a run": [{"Runs": name} | _costs(own) for name, own in groups.items()],
    }
    kept = []
    for title, rows in found.items():
        columns = [name for name in (rows or [{}])[0] if any(row[name] != NONE for row in rows)]
        if len(columns) > 1:
            kept.append(Table(title, columns, [[row[name] for name in columns] for row in rows]))
    return kept


def _scores(runs: Sequence[Run]) -> dict[str, str]:
    sides = [run.sides for run in runs if run.sides]
    others = [run.other_sides for run in runs if run.other_sides]
    verdicts = [run.audit.verdict if run.audit else "unknown" for run in runs]
    return {
        "Before": _averaged([accuracy(before) for before, _ in sides], "{:.3f}"),
        "After, by seed": " / ".join(f"{accuracy(after):.3f}" for _, after in sides) or NONE,
        "Gain in points": _gain(sides),
        "Right number anywhere": _averaged(_values(runs, "anywhere_gain", scale=100), "{:+.1f}"),
        "Other family, before": _averaged([accuracy(before) for before, _ in others], "{:.3f}"),
        "Its gain": _gain(others),
        "Audit": " / ".join(verdicts if len(set(verdicts)) > 1 else verdicts[:1]),
    }


def _costs(runs: Sequence[Run]) -> dict[str, str]:
    def tokens(role: str) -> str:
        names = (f"{role}_tokens", f"{role}_prompt_tokens", f"{role}_completion_tokens")
        return _averaged(_values(runs, *names), "{:,.0f}")

    ends = [run.held_out[-1].rollouts for run in runs if run.held_out]
    is_partial = any(_values(runs, "uncounted_calls"))
    return {
        "Rollouts": _averaged(_values(runs, "rollouts", "episodes") or ends, "{:,.0f}"),
        "Policy tokens": tokens("policy"),
        "Proposer tokens": tokens("proposer"),
        "Trained tokens": tokens("trained"),
        "TFLOP": _averaged(_values(runs, "flops", scale=1e-12), "over " * is_partial + "{:.3g}"),
        "Seconds": _averaged(_values(runs, "seconds"), "{:,.0f}"),
    }


def _values(runs: Sequence[Run], *names: str, scale: float = 1) -> list[float]:
    """For each run that has any of these figures, their sum."""
    figures = (run.summary | run.summary.get("spent", {}) for run in runs)
    found = ([each[name] for name in names if name in each] for each in figures)
    return [scale * sum(values) for values in found if values]


def _averaged(values: Sequence[float], form: str) -> str:
    return form.format(np.mean(values)) if values else NONE


def _by_task(sides: Sequence[Sequence[Reply]]) -> np.ndarray:
    scores = np.ma.masked_invalid([[reply.passed for reply in side] for side in sides])
    return scores.mean(axis=0).filled(np.nan)


def _difference(old: Sequence[Sequence[Reply]], new: Sequence[Sequence[Reply]]) -> str:
    questions = {tuple(reply.question for reply in side) for side in (*old, *new)}
    if not old or not new or len(questions) > 1:
        return NONE
    gains = 100 * (_by_task(new) - _by_task(old))
    gains = gains[~np.isnan(gains)]
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(gains.mean(), *student_interval(gains))


def _gain(sides: Sequence[Sequence[Sequence[Reply]]]) -> str:
    return _difference([before for before, _ in sides], [after for _, after in sides])


def _between(first: Sequence[Run], second: Sequence[Run]) -> str:
    return _difference(*([run.sides[-1] for run in runs if run.sides] for runs in (first, second)))
