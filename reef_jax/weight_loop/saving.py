"""What goes into a checkpoint: the train state, the recipe's memory, and a loop's own progress."""

from typing import Any

from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core.endpoint import Json
from reef_jax.learning.learner import TrainState
from reef_jax.weight_loop.recipe import Memory, Recipe


def save_training(
    saves: Checkpoints, step: int, state: TrainState, recipe: Recipe, progress: Json
) -> None:
    notes, arrays = recipe.remember()
    saves.save(step, _together(state, arrays), progress | {"recipe": notes})


def restore_training(
    saves: Checkpoints, step: int, like: TrainState, recipe: Recipe
) -> tuple[TrainState, Json]:
    own = recipe.remember().arrays
    restored, progress = saves.restore(step, _together(like, own))
    state, arrays = (restored, None) if own is None else restored
    recipe.recall(Memory(progress.pop("recipe", {}), arrays))
    return state, progress


def _together(state: TrainState, arrays: Any) -> Any:
    return state if arrays is None else (state, arrays)
