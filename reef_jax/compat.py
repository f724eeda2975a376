"""The modules that an earlier release's manual had recipes import. They stay importable."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json
from reef_jax.core.records import Completion, Group, Trajectory
from reef_jax.recipes.base import Batch, HarnessRecipe
from reef_jax.recipes.harness import patches, proposer
from reef_jax.recipes.harness import step as harness_step
from reef_jax.recipes.weights import grpo
from reef_jax.rollouts import evaluation


class Trace(Trajectory):
    """A trajectory whose reward is its `score`, and whose messages start after the prompt."""

    def __init__(
        self, prompt: str, answer: str, score: float | None = None, *rest: Any, **named: Any
    ) -> None:
        reward = named.pop("reward", None)  # `dataclasses.replace` passes it, with any new score.
        super().__init__(prompt, answer, reward if score is None else score, *rest, **named)

    @property
    def score(self) -> float | None:
        return self.reward

    digest = proposer.digest


def _as_trace(trajectory: Trajectory) -> Trace:
    own: Json = {"messages": trajectory.messages[trajectory.opening :], "opening": 0}
    return Trace(**vars(trajectory) | own)


class Recipe(HarnessRecipe):
    """A harness recipe that is two functions."""

    def __init__(
        self, step: Callable[[Any], None], first_cost: Callable[[ConfigDict, int], int]
    ) -> None:
        self._step = step
        vars(self)["first_cost"] = first_cost

    def step(self, step: harness_step.Step) -> None:
        run = step.run
        vars(step)["run"] = lambda *given, **named: list(map(_as_trace, run(*given, **named)))
        step.reported = step.reported and list(map(_as_trace, step.reported))
        self._step(step)

    def runs_code(self, config: ConfigDict) -> bool:
        return False


class CompletionsGroup(Group):
    @property
    def completions(self) -> list[Completion]:
        def completion(each: Trajectory) -> Completion:
            logprobs = tuple(logprob for turn in each.turns for logprob in turn.logprobs)
            return Completion(
                each.token_ids, logprobs, each.response, "length" if each.is_truncated else "stop"
            )

        return list(map(completion, self.trajectories))


class Grpo(grpo.Grpo):
    """Its subclasses override `gather`."""

    def gather(self, weights: Any, cursor: int) -> Batch:
        batch = super().sample(weights, cursor)
        return batch._replace(groups=[CompletionsGroup(**vars(group)) for group in batch.groups])

    def sample(self, weights: Any, cursor: int) -> Batch:
        return self.gather(weights, cursor)


MODULES: dict[str, dict[str, Any]] = {
    "weight_loop": {},
    "weight_loop.grpo": {"Grpo": Grpo, "Gathered": Batch},
    "harness_loop": {},
    "harness_loop.patches": vars(patches),
    "harness_loop.step": vars(harness_step)
    | {"Recipe": Recipe, "Trace": Trace, "cost_of": evaluation.cost_of},
    "harness_loop.traces": vars(proposer) | {"Trace": Trace},
}


def install() -> None:
    for name, members in MODULES.items():
        module = sys.modules[f"reef_jax.{name}"] = ModuleType(f"reef_jax.{name}")
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None, is_package=True)
        vars(module).update({k: v for k, v in members.items() if k[0] != "_"}, __path__=[])
        parent, _, own = module.__name__.rpartition(".")
        setattr(sys.modules[parent], own, module)
