"""A table of finished searches, with the seeds of one config in one row.

python -m reef_jax.experiments.search_results runs/harness/*/
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reef_jax.core.statistics import student_interval
from reef_jax.harness_loop.traces import mean_score
from reef_jax.store.files import read_json

COLUMNS = (
    *("Runs", "Before", "After, by seed", "Gain in points", "Right number anywhere"),
    *("Episodes", "Proposer tokens"),
)


def row(name: str, folders: Sequence[Path]) -> list[str]:
    """The interval is over tasks, each averaged over the seeds. It leaves out the seeds' spread."""
    summaries = [read_json(folder / "summary.json") for folder in folders]
    gains = []
    for folder, summary in zip(folders, summaries, strict=True):
        sides = read_json(folder / summary["eval_file"])["sides"]
        scores = [[mean_score(e["score"] for e in t["episodes"]) for t in side] for side in sides]
        before, after = (np.array(scores[at], float) for at in (0, -1))
        gains.append(100 * (after - before))
    by_task = np.nanmean(gains, axis=0)
    low, high = student_interval(by_task)

    def mean(key: str) -> float:
        return float(np.mean([(s | s["spent"]).get(key, np.nan) for s in summaries]))

    return [
        name,
        f"{mean('eval_before'):.3f}",
        " / ".join(f"{summary['eval_after']:.3f}" for summary in summaries),
        f"{by_task.mean():+.1f} [{low:+.1f}, {high:+.1f}]",
        f"{100 * mean('anywhere_gain'):+.1f}",
        f"{mean('episodes'):.0f}",
        f"{mean('proposer_prompt_tokens'):,.0f} in, {mean('proposer_completion_tokens'):,.0f} out",
    ]


def table(folders: Sequence[Path]) -> str:
    seeds: dict[str, list[Path]] = {}
    for folder in sorted(folders):
        seeds.setdefault(re.sub(r"-seed\d+$", "", folder.name), []).append(folder)
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(row(*each) for each in seeds.items())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


if __name__ == "__main__":
    print(table(list(map(Path, sys.argv[1:]))))
