"""`rollouts/`: a file of JSON Lines for each step, with the conversations that it drew."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Trajectory
from reef_jax.core.text_files import children
from reef_jax.store.files import FORMAT_VERSION, write_text


def rollout_row(group: int, trajectory: Trajectory, advantage: float | None = None) -> Json:
    return {
        "group": group,
        "messages": list(trajectory.messages),
        "reward": trajectory.reward,
        "rewards": dict(trajectory.rewards),
        "advantage": advantage,
        "finish_reason": trajectory.finish_reason,
        "feedback": trajectory.feedback,
    }


def write_rollouts(folder: Path, step: int, rows: Iterable[Json]) -> None:
    stamp = {"format_version": FORMAT_VERSION, "step": step}
    if text := "".join(json.dumps(stamp | row, default=str) + "\n" for row in rows):
        write_text(folder / f"step-{step:06d}.jsonl", text)


def rollout_files(folder: Path) -> dict[int, Path]:
    """By step, in order."""
    named = ((re.fullmatch(r"step-(\d+)\.jsonl", path.name), path) for path in children(folder))
    return dict(sorted((int(found[1]), path) for found, path in named if found))


def read_rollouts(path: Path) -> list[Json]:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        versions = [row.pop("format_version") for row in rows]
    except (KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    if max(versions, default=0) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {max(versions)}. Upgrade reef_jax.")
    return rows
