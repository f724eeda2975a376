"""The homework experiment's curves, summary and picture. Only first replies are graded.

python -m reef_jax.experiments.homework.results OUT.png RUN...

That draws the runs, and prints their figures beside those of the frozen runs among them. A second
table shows which lengths of reply please the student.
"""

import io
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from reef_jax.core.config import differences, load_config
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Task
from reef_jax.experiments.homework.student import (
    WINDOW,
    adaptation_session,
    grade,
    is_approval,
    rolling_rate,
)
from reef_jax.experiments.report.runs import without_seed
from reef_jax.experiments.report.tables import SeedTable, Table, difference_of
from reef_jax.recipes import stored_changes
from reef_jax.store.files import read_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.rewards import math_reward

RATES = ("list", "bold", "style_pass", "pass", "lenient_pass", "gold_present", "cut_off", "empty")
ENDS = 20  # The sessions at the start, and at the end, that are averaged apart.


def session_file(run: RunDirectory, number: int) -> Path:
    return run.path / "sessions" / f"{number:04d}.json"


def stored_sessions(run: RunDirectory) -> list[Json]:
    sessions = map(read_json, sorted(session_file(run, 0).parent.glob("[0-9]*.json")))
    return [session for session in sessions if session.get("is_over")]


def describe(reply: str, gold: str) -> Json:
    """Returns a first reply's grades, as a session stores them."""
    graded = grade(reply, gold)
    return {
        "markers": graded.markers,
        "work_steps": graded.work_steps,
        "list": graded.has_list,
        "bold": "bold" in graded.markers,
        "style_pass": graded.style_passed,
        "pass": graded.passed,
        "lenient_pass": graded.passed_lenient,
        "gold_present": graded.gold_present_lenient,
        "correct": bool(math_reward(Task("", gold), reply)),
        "empty": not reply.strip(),
    }


def _columns(sessions: Sequence[Json]) -> dict[str, list[Any]]:
    rows = [s | {"cut_off": s["turns"][0]["finish_reason"] == "length"} for s in sessions]
    return {f"{name}_rate": [row[name] for row in rows] for name in RATES} | {
        "accuracy": [row["correct"] for row in rows],
        "reply_tokens": [row["turns"][0]["tokens"] for row in rows],
    }


def curves(sessions: Sequence[Json]) -> dict[str, list[float]]:
    """Returns each figure's rolling mean over ten sessions."""
    return {name: rolling_rate(values) for name, values in _columns(sessions).items()}


def transcript(session: Json) -> str:
    said = (
        f"[release {turn['release']}] {turn['text']}\n\n[student] {turn['reaction']}\n"
        f"[reward {turn['reward']}]"
        for turn in session["turns"]
    )
    return "\n\n".join(said)


def summarise(sessions: Sequence[Json], config: ConfigDict) -> Json:
    """Returns the sessions' entries in `summary.json`."""
    summary: Json = {
        "sessions": len(sessions),
        "eval_size": 0,
        "eval_before": None,
        "eval_after": None,
    }
    for name, values in _columns(sessions).items():
        parts = {name: values, f"{name}_first_20": values[:ENDS], f"{name}_last_20": values[-ENDS:]}
        summary |= {key: float(np.mean(part)) for key, part in parts.items()}
    passed = [session["pass"] for session in sessions]
    adapted = adaptation_session(passed)
    turns = [turn for session in sessions for turn in session["turns"]]
    judged = [turn for turn in turns if turn["reward"] is not None]
    # Only a scripted reaction has a known meaning. A neutral verdict counts as a miss.
    agreed = [
        turn["reward"] == (1 if is_approval(turn["reaction"]) else -1)
        for turn in judged
        if turn["scripted"]
    ]
    return summary | {
        "adaptation_session": adapted,
        "passes_after_adaptation": None if adapted is None else sum(passed[adapted:]),
        "style_adaptation_session": adaptation_session([s["style_pass"] for s in sessions]),
        "judged_turns": sum(turn["judged"] for turn in turns),
        "judge_agreement": float(np.mean(agreed)) if agreed else None,
        "scripted_share": float(np.mean([turn["scripted"] for turn in turns])),
        "substitutions": substitutions(config),
    }


def substitutions(config: ConfigDict) -> list[str]:
    """Lists the departures from reef's setup. Any of them makes the result incomparable."""
    reference = load_config("homework_qwen3_4b")
    ignored = (
        "seed",
        "model.remat",
        "mesh.",
        "server.",
        "train.",
        "release.",
        "checkpoint.",
        "data.train",
    )
    changed = differences(reference, config)
    named = [f"{key}={new!r}" for key, (_, new) in changed.items() if not key.startswith(ignored)]
    return ["our own agent and prompts", *named]


class HomeworkRun(NamedTuple):
    """One run's sessions."""

    seed: int
    is_frozen: bool
    sessions: Sequence[Json]

    def adapted_within(self, end: int) -> int | None:
        """The adaptation session, if the first `end` sessions have one."""
        return adaptation_session([session["pass"] for session in self.sessions[:end]])


def read_groups(runs: Sequence[RunDirectory]) -> dict[str, list[HomeworkRun]]:
    """Groups the runs by their folders' names, less the seed that a sweep puts at the end.

    The runs of a group must have one config, apart from their seeds and their lengths.
    """
    groups = defaultdict(list)
    firsts: dict[str, RunDirectory] = {}
    for run in runs:
        name = without_seed(run.path.name)
        first = firsts.setdefault(name, run)
        if keys := differences(first.config(), run.config()).keys() - {"seed", "steps"}:
            raise UserError(
                f"{first.path} and {run.path} are named as seeds of one experiment, but differ in "
                f"{', '.join(sorted(keys))}. Rename one of them."
            )
        if sessions := stored_sessions(run):
            read = HomeworkRun(run.config().seed, stored_changes(run) == "nothing", sessions)
            groups[name].append(read)
    return dict(groups)


COMPARED = {
    "pass_rate": "Pass rate",
    "lenient_pass_rate": "Lenient pass rate",
    "style_pass_rate": "Style pass rate",
    "accuracy": "Accuracy",
    "gold_present_rate": "Right number anywhere",
}


def comparison(groups: Mapping[str, Sequence[HomeworkRun]]) -> Table:
    """Tabulates each group over the second half of the sessions that all runs have finished.

    A learning group has a second row, for its lead over the frozen runs on the same problems.
    """
    runs = [run for own in groups.values() for run in own]
    end = min(len(run.sessions) for run in runs)
    start = end // 2
    if len({tuple(session["gold"] for session in run.sessions[:end]) for run in runs}) > 1:
        raise UserError("These runs had different problems, so they cannot be compared.")
    frozen = [run for run in runs if run.is_frozen]

    def scores(own: Sequence[HomeworkRun], name: str) -> SeedTable:
        rows = [_columns(run.sessions[start:end])[name] for run in own]
        return SeedTable([run.seed for run in own], rows)

    def by_seed(own: Sequence[HomeworkRun], name: str, form: str) -> str:
        return " / ".join(form.format(np.mean(row)) for row in scores(own, name).rows)

    rows = []
    for group, own in groups.items():
        adapted = [each.adapted_within(end) for each in own]
        rates = [by_seed(own, name, "{:.2f}") for name in COMPARED]
        tokens = by_seed(own, "reply_tokens", "{:.0f}")
        rows.append([group, " / ".join(map(str, adapted)), *rates, tokens])
        if frozen and not own[0].is_frozen:
            leads = (difference_of(scores(frozen, name), scores(own, name)) for name in COMPARED)
            cells = [lead.text(in_points=True) if lead else "" for lead in leads]
            rows.append(["Its lead over frozen, in points", "", *cells, ""])
    columns = ["Runs", "Adaptation session", *COMPARED.values(), "Tokens in a reply"]
    return Table(f"Sessions {start} to {end - 1}, by seed", columns, rows)


LENGTH_EDGES = (50, 125, 200)  # In tokens.


def by_length(groups: Mapping[str, Sequence[HomeworkRun]]) -> Table:
    """Tabulates each group's first replies by their length, over all its seeds and sessions."""
    names = [f"{low} to {high - 1}" for low, high in pairwise((0, *LENGTH_EDGES))]
    names += ["Longer", "Cut off"]
    rows = []
    for group, own in groups.items():
        found = _columns([session for run in own for session in run.sessions])
        bins = np.digitize(found["reply_tokens"], LENGTH_EDGES)
        bins[np.array(found["cut_off_rate"])] = names.index("Cut off")
        for number in np.unique(bins):
            is_inside = bins == number
            style = np.mean(found["style_pass_rate"], where=is_inside)
            accuracy = np.mean(found["accuracy"], where=is_inside)
            count = str(is_inside.sum())
            rows.append([group, names[number], count, f"{style:.2f}", f"{accuracy:.2f}"])
    columns = ["Runs", "Tokens", "Replies", "Style pass rate", "Accuracy"]
    return Table("All first replies, by length", columns, rows)


PANELS = {
    "list_rate": "Has a list",
    "bold_rate": "Has bold text",
    "style_pass_rate": "Passes on style (rules A and B)",
    "accuracy": "Has the right answer",
    "pass_rate": "Passes, answer included",
    "reply_tokens": "Tokens in a reply",
}


def draw_picture(groups: Mapping[str, Sequence[HomeworkRun]]) -> bytes:
    """Plots each group's mean curves, with a band from its lowest seed to its highest, as a PNG.

    A triangle marks each run's adaptation session.
    """
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(2, 3, sharex=True).flat, strict=True))
    for number, (group, own) in enumerate(groups.items()):
        colour = "0.45" if own[0].is_frozen else f"C{number}"
        end = min(len(run.sessions) for run in own)
        by_seed = [curves(run.sessions[:end]) for run in own]
        for name, panel in panels.items():
            rates = np.array([each[name] for each in by_seed])
            panel.plot(rates.mean(axis=0), color=colour, label=group)
            panel.fill_between(
                range(end), rates.min(axis=0), rates.max(axis=0), color=colour, alpha=0.15, lw=0
            )
        adapted = [run.adapted_within(end) for run in own]
        marks = [session for session in adapted if session is not None]
        panels["pass_rate"].plot(marks, [0.97 - 0.06 * number] * len(marks), "v", color=colour)
    for name, panel in panels.items():
        panel.set(title=PANELS[name], ylim=(0, None) if name == "reply_tokens" else (-0.03, 1.03))
        panel.grid(alpha=0.25)
    panels["list_rate"].legend(frameon=False)
    figure.supxlabel("Session")
    figure.supylabel(f"Mean over the last {WINDOW} first replies")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


if __name__ == "__main__":
    found = read_groups(list(map(RunDirectory.existing, sys.argv[2:])))
    Path(sys.argv[1]).write_bytes(draw_picture(found))
    print(comparison(found).markdown())
    print()
    print(by_length(found).markdown())
