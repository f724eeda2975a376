"""The report's tables, for the page and for the terminal.

Where runs have several seeds, the interval of a gain covers the seeds as well as the tasks.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from reef_jax.experiments.report.runs import BY_SEED, Point, Run, Side, grouped, mean_score, sets_of
from reef_jax.experiments.two_loops.shares import contrasts
from reef_jax.judging.intervals import crossed_interval, gain_interval

NONE = "-"
CONTROL_TABLE = "Against the control with shuffled rewards"
NAMING = ("Runs", "Set", "Key", "Figure")  # The columns that say what a row is about.
# The curves that tell how the policy changes as it trains.
POLICY_CURVES = {"entropy": "Entropy", "kl": "KL from the start", "length/mean": "Reply length"}
Row = dict[str, str]


class Table(NamedTuple):
    """A table of text, for the page and for the terminal."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "\n".join([f"{self.title}\n", *(f"| {' | '.join(cells)} |" for cells in lines)])


class SeedTable(NamedTuple):
    """Each task's score in each run of a group. NaN is unscored."""

    seeds: Sequence[int]
    rows: Sequence[Sequence[float] | np.ndarray]

    @property
    def has_seeds(self) -> bool:
        """Whether it shows how seeds differ. Copies of one run do not."""
        return len(set(self.seeds)) == len(self.seeds) > 1

    def by_seed(self) -> np.ndarray:
        return np.array(self.rows, dtype=float)[np.argsort(self.seeds, kind="stable")]


class Scores(NamedTuple):
    """One evaluation of one set for each run of a group."""

    seeds: list[int]
    sides: list[Side]

    def table(self) -> SeedTable:
        return SeedTable(self.seeds, [[reply.score for reply in side] for side in self.sides])


class Difference(NamedTuple):
    """How far one group's scores are above another's, with its 95% intervals."""

    mean: float
    over_tasks: tuple[float, float]
    over_both: tuple[float, float] | None  # Seeds and tasks. It needs several seeds on each side.

    def text(self, in_points: bool) -> str:
        """Formats the mean with the widest of its intervals."""
        interval = self.over_both or self.over_tasks
        return f"{_signed(self.mean, in_points)} {_bracket(interval, in_points)}"

    def cells(self, name: str, in_points: bool) -> Row:
        covers = "seeds and tasks" if self.over_both else "tasks only"
        alone = _bracket(self.over_tasks, in_points) if self.over_both else NONE
        return {name: self.text(in_points), "Interval covers": covers, "Over tasks alone": alone}


def _signed(value: float, in_points: bool) -> str:
    return f"{100 * value:+.1f}" if in_points else f"{value:+.3f}"


def _bracket(interval: tuple[float, float], in_points: bool) -> str:
    return f"[{', '.join(_signed(end, in_points) for end in interval)}]"


def tables(runs: Sequence[Run]) -> list[Table]:
    """Returns the report's tables, without the rows, columns and tables that would be empty."""
    groups = grouped(runs)
    controls = _controls(groups)
    scores = [each for name, own in groups.items() for each in _scores(name, own)]
    compared = [name for name in groups if name not in controls.values()]
    found = {
        "Held-out accuracy": [row for row, is_accuracy in scores if is_accuracy],
        "Held-out mean reward": [row for row, is_accuracy in scores if not is_accuracy],
        "Other held-out figures": [r for name, own in groups.items() for r in _measured(name, own)],
        CONTROL_TABLE: [
            {"Runs": name} | row | {"Verdict": _verdict(difference)}
            for name, control in controls.items()
            for row, difference in _between(groups[control], groups[name])
        ],
        "One against another": [
            {"Runs": f"{second} - {first}"} | row
            for first, second in itertools.combinations(compared, 2)
            for row, _ in _between(groups[first], groups[second])
        ],
        "Each harness with each set of weights": [
            row for own in groups.values() for row in _crossings(own)
        ],
        "Which loop earned the gain": [row for own in groups.values() for row in _shares(own)],
        "Training reward": [{"Runs": name} | _rewards(own) for name, own in groups.items()],
        "The policy, in the first and the last fifth of the steps": [
            {"Runs": name} | _policy(own) for name, own in groups.items()
        ],
        "Keys that differ": _differing(groups),
        "Spent by a run": [{"Runs": name} | _costs(own) for name, own in groups.items()],
    }
    has_sets = any(len(run.sets) > 1 for run in runs) or len(sets_of(runs)) > 1
    kept = []
    for title, rows in found.items():
        rows = [r for r in rows if any(r[name] != NONE for name in r if name not in NAMING)]
        names = dict.fromkeys(name for row in rows for name in row if has_sets or name != "Set")
        columns = [name for name in names if any(row.get(name, NONE) != NONE for row in rows)]
        if rows:
            cells = [[row.get(name, NONE) for name in columns] for row in rows]
            kept.append(Table(title, columns, cells))
    return kept


def _controls(groups: dict[str, list[Run]]) -> dict[str, str]:
    """The name of each group's control: the group that differs only in its shuffled rewards."""
    shuffled = {own[0].trial: name for name, own in groups.items() if own[0].is_control}
    return {
        name: shuffled[own[0].trial]
        for name, own in groups.items()
        if not own[0].is_control and own[0].trial in shuffled
    }


def _scores(name: str, runs: Sequence[Run]) -> Iterator[tuple[Row, bool]]:
    """Yields a row for each held-out set of a group, and whether its scores are accuracy."""
    verdicts = [run.audit.verdict if run.audit else "unknown" for run in runs]
    audits = {"Audit": " / ".join(verdicts if len(set(verdicts)) > 1 else verdicts[:1])}
    sets = sets_of(runs)
    if not sets:
        yield {"Runs": name, "Set": NONE} | audits, True
    for number, (label, own) in enumerate(sets.items()):
        is_accuracy = all(each.is_accuracy for each in own)
        before = _scores_at(runs, label, 0)
        after = _scores_at(runs, label, -1)
        ends = list(map(mean_score, after.sides))
        row = {
            "Runs": name,
            "Set": label,
            "Before": _averaged(list(map(mean_score, before.sides)), "{:.3f}"),
            "After, by seed": " / ".join(f"{each:.3f}" for each in ends) or NONE,
            "Spread over seeds": _spread(ends),
        }
        heading = "Gain in points" if is_accuracy else "Gain"
        row |= dict.fromkeys((heading, "Interval covers", "Over tasks alone"), NONE)
        if gain := _difference(before, after):
            row |= gain.cells(heading, is_accuracy)
        summaries = (
            r.summary.get("evals", {}).get(label, {}) if number else r.summary for r in runs
        )
        lenient = [100 * each["anywhere_gain"] for each in summaries if "anywhere_gain" in each]
        yield row | {"Right number anywhere": _averaged(lenient, "{:+.1f}")} | audits, is_accuracy


def _scores_at(runs: Sequence[Run], label: str, end: int) -> Scores:
    """The first or the last scores on a set, of the runs that have both."""
    found = [(run, own) for run in runs for own in run.sets if own.label == label and own.sides]
    return Scores([run.seed for run, _ in found], [own.sides[end] for _, own in found])


def _difference(old: Scores, new: Scores) -> Difference | None:
    """Compares on the tasks that every run scored, or gives None unless all had the same tasks."""
    tasks = {tuple((each.question, each.gold) for each in side) for side in old.sides + new.sides}
    if not old.sides or not new.sides or len(tasks) > 1:
        return None
    return difference_of(old.table(), new.table())


def difference_of(old: SeedTable, new: SeedTable) -> Difference | None:
    """Compares two groups on the tasks that every run scored, or gives None if there are none."""
    before = old.by_seed()
    after = new.by_seed()
    is_scored = ~np.isnan(np.concatenate([before, after])).any(axis=0)
    if not is_scored.any():
        return None
    before = before[:, is_scored]
    after = after[:, is_scored]
    over_both = None
    if old.has_seeds and new.has_seeds:
        over_both = crossed_interval(before, after, are_paired=set(old.seeds) == set(new.seeds))
    over_tasks = gain_interval(before.mean(axis=0), after.mean(axis=0))
    return Difference(float(after.mean() - before.mean()), over_tasks, over_both)


def _between(first: Sequence[Run], second: Sequence[Run]) -> Iterator[tuple[Row, Difference]]:
    """Yields the difference of their last scores, on each set that one reward scored for both."""
    if first[0].scored_by != second[0].scored_by:
        return
    for (old_label, old), (label, new) in itertools.product(
        sets_of(first).items(), sets_of(second).items()
    ):
        difference = _difference(_scores_at(first, old_label, -1), _scores_at(second, label, -1))
        if difference:
            in_points = all(each.is_accuracy for each in (*old, *new))
            row = {"Set": label, "Difference in points": NONE, "Difference in reward": NONE}
            name = "Difference in points" if in_points else "Difference in reward"
            yield row | difference.cells(name, in_points), difference


def _crossings(runs: Sequence[Run]) -> Iterator[Row]:
    """Yields each harness's mean scores, if these are the frozen arms of comparisons."""
    crossed = [run.crossed for run in runs if contrasts(run.crossed)]
    for harness, by_weights in crossed[0].items() if crossed else ():
        row = {"Runs": str(PurePosixPath(runs[0].group).with_name(harness))}
        for weights in by_weights:
            known = [s for each in crossed for s in each[harness][weights] if s is not None]
            row[f"With the weights of {weights}"] = _averaged(known, "{:.3f}")
        yield row


def _shares(runs: Sequence[Run]) -> Iterator[Row]:
    """Yields a row for each figure of each pairing, if these are the frozen arms of comparisons."""
    finished = [run for run in runs if run.crossed]
    seeds = [run.seed for run in finished]
    by_seed = [contrasts(run.crossed) for run in finished]
    for pairing, figures in by_seed[0].items() if by_seed else ():
        in_points = all(run.sets[0].is_accuracy for run in finished)
        heading = "Gain in points" if in_points else "Gain"
        for figure in figures:
            before, after = zip(*(each[pairing][figure] for each in by_seed), strict=True)
            if gain := difference_of(SeedTable(seeds, before), SeedTable(seeds, after)):
                name = PurePosixPath(runs[0].group).with_name(pairing)
                yield {"Runs": str(name), "Figure": figure} | gain.cells(heading, in_points)


def _verdict(difference: Difference) -> str:
    low, high = difference.over_both or difference.over_tasks
    if low <= 0 <= high:
        return "no difference shown"
    side = "above" if low > 0 else "below"
    return side if difference.over_both else f"{side}, but other seeds may not be"


def _measured(name: str, runs: Sequence[Run]) -> Iterator[Row]:
    """Yields a row for each figure that a recipe measures itself, such as a held-out loss."""
    measured = [run.summary.get("measured", {}) for run in runs]
    for key in dict.fromkeys(itertools.chain(*measured)):
        own = [each[key] for each in measured if key in each]
        yield {
            "Runs": name,
            "Figure": key.removeprefix("eval/"),
            "Before": _averaged([each["before"] for each in own], "{:.3f}"),
            "After, by seed": " / ".join(f"{each['after']:.3f}" for each in own),
            "Spread over seeds": _spread([each["after"] for each in own]),
        }


def _fifths(curves: Sequence[Sequence[Point]]) -> tuple[list[float], list[float]]:
    """The mean of each curve's first fifth, and of its last."""
    first = []
    last = []
    for curve in filter(None, curves):
        fifth = math.ceil(len(curve) / 5)
        first.append(float(np.mean([point.score for point in curve[:fifth]])))
        last.append(float(np.mean([point.score for point in curve[-fifth:]])))
    return first, last


def _rewards(runs: Sequence[Run]) -> Row:
    first, last = _fifths([run.training for run in runs])
    return {
        "First fifth of the steps": _averaged(first, "{:.3f}"),
        "Last fifth, by seed": " / ".join(f"{each:.3f}" for each in last) or NONE,
        "Spread over seeds": _spread(last),
    }


def _policy(runs: Sequence[Run]) -> Row:
    row = {}
    for key, title in POLICY_CURVES.items():
        first, last = _fifths([run.curves.get(key, []) for run in runs])
        form = "{:,.1f}" if key == "length/mean" else "{:.4f}"
        row[title] = f"{_averaged(first, form)} to {_averaged(last, form)}" if first else NONE
    return row


def _differing(groups: dict[str, list[Run]]) -> list[Row]:
    """A row for each key that two of the groups read with different values."""
    settings = {name: runs[0].settings for name, runs in groups.items()}
    keys = sorted({key for own in settings.values() for key in own} - set(BY_SEED))
    rows = []
    for key in keys:
        # Only a config that sets a key under `user` has it, and that is a difference too.
        absent = "not set" if key.startswith("user.") else NONE
        cells = {name: repr(own[key]) if key in own else absent for name, own in settings.items()}
        if len(set(cells.values()) - {NONE}) > 1:
            rows.append({"Key": key} | cells)
    return rows


def _spread(values: Sequence[float]) -> str:
    """Formats the mean and the standard deviation."""
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else NONE


def _costs(runs: Sequence[Run]) -> Row:
    def tokens(role: str) -> str:
        names = (f"{role}_tokens", f"{role}_prompt_tokens", f"{role}_completion_tokens")
        return _averaged(_values(runs, *names), "{:,.0f}")

    drawn = (run.curves["step"][-1].rollouts for run in runs if run.curves)
    ends = [count for count in drawn if count]
    flops_format = "over {:.3g}" if any(_values(runs, "uncounted_calls")) else "{:.3g}"
    return {
        "Rollouts": _averaged(_values(runs, "rollouts", "episodes") or ends, "{:,.0f}"),
        "Policy tokens": tokens("policy"),
        "Proposer tokens": tokens("proposer"),
        "Trained tokens": tokens("trained"),
        "TFLOP": _averaged(_values(runs, "flops", scale=1e-12), flops_format),
        "Seconds": _averaged(_values(runs, "seconds"), "{:,.0f}"),
    }


def _values(runs: Sequence[Run], *names: str, scale: float = 1) -> list[float]:
    """Sums these figures, for each run that has any of them."""
    figures = (run.summary | run.summary.get("spent", {}) for run in runs)
    found = ([each[name] for name in names if name in each] for each in figures)
    return [scale * sum(values) for values in found if values]


def _averaged(values: Sequence[float], form: str) -> str:
    return form.format(np.mean(values)) if values else NONE
