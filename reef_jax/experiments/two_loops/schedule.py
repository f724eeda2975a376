"""Which loop each arm runs when, and the config that each loop is given."""

from typing import Literal, NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.config import with_overrides
from reef_jax.core.errors import UserError
from reef_jax.recipes import checked_recipe, find_recipe

Kind = Literal["harness", "weights"]


ARMS: dict[str, tuple[Kind, ...]] = {  # The turns of one round.
    "frozen": (),
    "prompt": (),
    "harness": ("harness",),
    "weights": ("weights",),
    "both": ("harness", "weights"),
}


class Phase(NamedTuple):
    """One turn of an arm, as it is planned."""

    loop: Kind
    until: int  # Rollouts since the arm began, so one turn's excess comes out of the next.
    ends_round: bool


def arms_of(settings: ConfigDict) -> list[str]:
    """Lists the arms that the config asks for, in the order in which they run."""
    wanted = {"frozen", *settings.arms}
    if settings.prompt.strip():
        wanted.add("prompt")
    return [name for name in ARMS if name in wanted]


def turns_of(arm: str, settings: ConfigDict) -> list[Phase]:
    """Shares the budget out evenly among the arm's turns."""
    loops = ARMS[arm] * settings.rounds
    return [
        Phase(loop, settings.budget * number // len(loops), number % len(ARMS[arm]) == 0)
        for number, loop in enumerate(loops, start=1)
    ]


def training_config(config: ConfigDict) -> ConfigDict:
    """Returns the weight loop's config. It trains on the agent's episodes, under the harness."""
    return with_overrides(config, {"experiment": "", "rollout.agent": True, "gate.policy": "auto"})


def search_config(config: ConfigDict) -> ConfigDict:
    """Returns the harness loop's config. It samples as the sealed tasks are scored."""
    own = {
        "experiment": "",
        "recipe": config.two_loops.harness_recipe,
        "model.lora_rank": 0,
        "sampling.temperature": config.eval.temperature,
    }
    return with_overrides(config, own)


def check(config: ConfigDict) -> None:
    """Refuses a config with which the arms cannot be compared."""
    settings = config.two_loops
    recipe = find_recipe(config)
    if recipe.changes != "weights" or not recipe.runs_tasks or recipe.is_supervised:
        raise UserError(
            f"recipe={config.recipe}, but two_loops trains on its own rollouts of tasks, as grpo "
            "and sao do. Name the search in two_loops.harness_recipe."
        )
    if find_recipe(config, "two_loops.harness_recipe").changes != "files":
        raise UserError(f"two_loops.harness_recipe={settings.harness_recipe} changes no files.")
    unbudgeted = recipe.needs(config).unbudgeted_keys
    for key in ("endpoint.url", "search.budget", "rollout.max_staleness", *unbudgeted):
        if config[key]:
            raise UserError(
                f"{key} has no place in two_loops, whose arms share one local model, one "
                "two_loops.budget and one verifier. Unset it."
            )
    checked_recipe(training_config(config))
    checked_recipe(search_config(config))
    if config.data.eval_size < 2:
        raise UserError("two_loops compares its arms on sealed tasks. Raise data.eval_size.")
    training = [arm for arm in arms_of(settings) if "weights" in ARMS[arm]]
    for arm in reversed(training):  # `both` needs the most, so it is named first.
        needed = len(ARMS[arm]) * settings.rounds * rollouts_for_step(config, is_first=True)
        if settings.budget < needed:
            raise UserError(
                f"two_loops.budget={settings.budget} leaves `{arm}` no room for an update in each "
                f"of {settings.rounds} round(s). Raise it to {needed}, or lower rollout.prompts."
            )


def rollouts_for_step(config: ConfigDict, *, is_first: bool) -> int:
    """Counts the rollouts that the next update may start."""
    needs = find_recipe(config).needs(config)
    tasks = needs.tasks + needs.queued_tasks if is_first else needs.tasks
    return tasks * needs.group_size
