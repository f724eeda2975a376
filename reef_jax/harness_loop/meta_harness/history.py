"""Every candidate so far, losers too, laid out as files for a proposer to browse."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from reef_jax.core.endpoint import Json
from reef_jax.harness_loop.runner import Tree
from reef_jax.harness_loop.traces import Trace, mean_score
from reef_jax.store.trees import write_folder


@dataclass
class Entry:
    id: int
    iteration: int
    name: str
    hypothesis: str = ""
    changes: str = ""
    parent: int | None = None
    outcome: Literal["scored", "incomplete", "invalid"] = "invalid"
    reason: str = ""  # Why it is invalid.
    tree: dict[str, str] | None = None  # As `Step.keep` gives it.
    scores: list[list[float | None]] = field(default_factory=list)  # [task][repeat]
    cost: float = 0.0  # Prompt tokens in a mean episode.
    summary: str = ""  # Of its traces, by the proposer.

    @property
    def mean(self) -> float | None:
        return mean_score(score for task in self.scores for score in task)

    def row(self) -> Json:
        by_task = list(map(mean_score, self.scores))
        told = {k: v for k, v in asdict(self).items() if k not in ("tree", "scores", "summary")}
        return told | {"mean": self.mean, "by_task": by_task}


def frontier(entries: Sequence[Entry]) -> Json:
    """Only a strictly higher score takes a place from an earlier candidate."""
    scored = [entry for entry in entries if entry.outcome == "scored"]
    ranked = sorted(scored, key=lambda entry: (-(entry.mean or 0.0), entry.cost))
    cheapest: list[Entry] = []
    for entry in ranked:
        if not cheapest or entry.cost < cheapest[-1].cost:
            cheapest.append(entry)
    columns = zip(*(entry.row()["by_task"] for entry in scored), strict=True)
    return {
        "best": max(scored, key=lambda entry: entry.mean or 0.0).id if scored else None,
        "best_by_task": [scored[column.index(max(column))].id for column in columns],
        "score_for_cost": [entry.id for entry in cheapest],
    }


@dataclass(frozen=True)
class History:
    folder: Path

    def keep_only(self, entries: Sequence[Entry]) -> None:
        """Removes what a step that was never committed left."""
        for path in self.folder.glob("candidates/*"):
            if path.name not in {str(entry.id) for entry in entries}:
                shutil.rmtree(path)

    def add(self, entry: Entry, tree: Tree, traces: Sequence[Sequence[Trace]]) -> None:
        """`traces` is [task][repeat]."""
        files = {f"tree/{path}": text for path, text in tree.items()}
        files |= {"meta.json": json.dumps(entry.row()), "scores.json": json.dumps(entry.scores)}
        files |= {"summary.md": entry.summary} if entry.summary else {}
        for task, repeats in enumerate(traces):
            files |= {
                f"traces/{task}-{n}.jsonl": as_lines(trace) for n, trace in enumerate(repeats)
            }
        write_folder(self.folder / "candidates" / str(entry.id), files)

    def index(self, entries: Sequence[Entry]) -> None:
        rows = "".join(json.dumps(entry.row()) + "\n" for entry in entries)
        write_folder(
            self.folder, {"summary.jsonl": rows, "frontier.json": json.dumps(frontier(entries))}
        )

    def copy(self, target: Path, entries: Sequence[Entry], detail: str) -> None:
        """What a proposer may see. It gets a copy, so not even a bug lets it change history."""
        hidden = {"scores": ("traces", "summary.md"), "summaries": ("traces",)}.get(detail, ())
        for entry in entries:
            source = self.folder / "candidates" / str(entry.id)

            def left_out(folder: str, names: list[str], top: Path = source) -> Sequence[str]:
                return hidden if Path(folder) == top else ()

            shutil.copytree(source, target / "candidates" / source.name, ignore=left_out)
        History(target).index(entries)


def as_lines(trace: Trace) -> str:
    ending = {name: getattr(trace, name) for name in ("answer", "end_reason", "score", "feedback")}
    events = [{"role": "user", "content": trace.prompt}, *trace.messages, ending]
    return "".join(json.dumps(event) + "\n" for event in events)
