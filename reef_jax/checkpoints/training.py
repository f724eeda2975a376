"""Orbax checkpoints of everything that a run needs in order to continue exactly."""

import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from reef_jax.core.errors import RunError, UserError

FORMAT_VERSION = 1


class Checkpoints:
    """Saves in the background. A failed save raises at the next save, or on closing."""

    def __init__(self, folder: Path, *, keep: int) -> None:
        self._folder = folder
        _remove_unfinished(folder)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep)
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, arrays: Any, progress: dict[str, Any]) -> None:
        content = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **progress}),
        )
        self.wait()
        if not self._manager.save(step, args=content, force=True):
            raise RunError(f"Orbax did not save step {step} in {self._folder}.")

    def restore(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        """Restores into the shardings of `like`, whatever the devices were when it was saved."""
        target = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), like
        )
        progress = self._restore(step, progress=ocp.args.JsonRestore()).progress
        if (version := progress.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{self._folder} has format version {version}. Upgrade reef_jax.")
        return self._restore(step, arrays=ocp.args.StandardRestore(target)).arrays, progress

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise plain types.
            raise RunError(
                f"Cannot read the checkpoint {self._folder / str(step)}: {error}. Move that folder "
                "away to resume from the one before it."
            ) from error

    def wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            raise RunError(f"A checkpoint could not be saved in {self._folder}: {error}") from error

    def close(self) -> None:
        self.wait()
        self._manager.close()


def _remove_unfinished(folder: Path) -> None:
    """Orbax would take an empty folder named like a step for that step's checkpoint."""
    for path in folder.glob("*"):
        is_empty_step = path.name.isdigit() and path.is_dir() and not any(path.iterdir())
        if is_empty_step or ".orbax-checkpoint-tmp" in path.name:
            shutil.rmtree(path)
