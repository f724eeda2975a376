"""What a recipe is: one class, which says all about itself. The loop does the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from ml_collections import ConfigDict

from reef_jax.core import hosts, plugins
from reef_jax.core.config import with_defaults
from reef_jax.core.config_checks import FILE_KINDS, check_update
from reef_jax.core.endpoint import Json, Scorer
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import (
    Group,
    Metrics,
    Prompt,
    Sample,
    SamplingSettings,
    Stream,
    sampling_settings,
    shuffled_slice,
)
from reef_jax.recipes.harness.patches import UnusableError
from reef_jax.rollouts.outside import names_model
from reef_jax.rollouts.rollout import Rollouts, needs_engine
from reef_jax.store.records import Record, Records, Status

if TYPE_CHECKING:
    from reef_jax.learning.learner import TrainState
    from reef_jax.learning.scalar_model import ScalarLearner
    from reef_jax.loop.parts import Parts
    from reef_jax.model.policy import Weights
    from reef_jax.recipes.harness.step import Step

NO_GATE = ("auto", "always")  # For weights.


class Recipe:
    """By itself it learns nothing, which under `serve` leaves the recording."""

    changes: ClassVar[str] = "nothing"  # Or weights, or files.
    keys: ClassVar[Mapping[str, Any]] = {}  # Its own config keys, with their defaults.
    positive: ClassVar[Sequence[str]] = ()  # Those of its keys that must be above 0.
    choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    takes_requests: ClassVar[bool] = False  # Changes that a person asks for in plain words.
    served: ClassVar[type[ServedRecipe] | None] = None  # What a weight recipe does under `serve`.

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        """Raises a UserError for settings that cannot work. Nothing has been loaded yet."""

    @classmethod
    def check_driver(cls, config: ConfigDict, is_served: bool) -> None:
        """The checks that all recipes of its kind share, and then its own."""
        if not is_served:
            raise UserError(f"A config with recipe={config.recipe} is for `reef-jax serve`.")


def refuse(*cases: tuple[Any, str]) -> None:
    """Raises the first message whose condition holds."""
    for is_wrong, message in cases:
        if is_wrong:
            raise UserError(message)


class Batch(NamedTuple):
    samples: list[Sample]
    groups: Sequence[Group] = ()  # All that were sampled, trained on or not.
    cursor: int = 0  # Tasks taken since the run began. 0 goes on after those that were drawn.
    metrics: Metrics = {}


class Memory(NamedTuple):
    """A recipe's own part of a checkpoint."""

    notes: Json
    arrays: Any = None


class WeightRecipe(Recipe):
    """It draws samples and gives them advantages. Most need only `sample`."""

    changes = "weights"
    runs_tasks: ClassVar[bool] = True  # It has training and held-out tasks.
    uses_harness: ClassVar[bool] = True  # Its rollouts, and its evaluation, have harness.folder.
    is_supervised: ClassVar[bool] = False
    reads_targets: ClassVar[bool] = False  # It samples no reply to a training task.
    is_asynchronous: ClassVar[bool] = False  # Its rollouts go on during an update.
    compares_groups: ClassVar[bool] = False  # It reads rollout.advantage and process.scorer.
    drawn_until = 0  # The cursor after the last task that this step has taken.

    def __init__(self, config: ConfigDict, prompts: Sequence[Prompt], rollouts: Rollouts) -> None:
        self.config, self.prompts, self.rollouts = config, prompts, rollouts

    @classmethod
    def build(cls, parts: Parts) -> Self:
        """A recipe that needs more, such as a second model, takes that from `parts`."""
        return cls(parts.config, parts.prompts, parts.rollouts)

    def sample(self, weights: Weights, cursor: int) -> Batch:
        """If it raises a RunError, its memory must be as it was."""
        raise NotImplementedError

    def draw(self, weights: Weights, cursor: int) -> list[Group]:
        """A group of rollouts for each of the next `rollout.prompts` tasks."""
        return self.rollouts(weights, *self.batch_at(cursor))

    def batch_at(self, cursor: int) -> tuple[list[Prompt], int, SamplingSettings, tuple[int, ...]]:
        config, rollout = self.config, self.config.rollout
        prompts = shuffled_slice(self.prompts, config.seed, cursor, rollout.prompts)
        self.drawn_until = max(self.drawn_until, cursor + len(prompts))
        seed, settings = (config.seed, Stream.ROLLOUT, cursor), sampling_settings(config.sampling)
        return prompts, rollout.group_size, settings, seed

    def prepare(self, draw_curves: Callable[[int, Metrics], None]) -> None:
        """Work that comes before the first step. It is called again after every restart."""

    def measure(self, weights: Weights) -> Metrics:
        """Held-out figures of its own, such as a loss. They are taken whenever `eval` is due."""
        return {}

    def note_updates(self, count: int) -> None:
        """So many were applied to the weights since `sample`."""

    def remember(self) -> Memory:
        return Memory({})

    def recall(self, memory: Memory) -> None:
        """Takes up what `remember` gave before a restart."""

    def auxiliary_models(self) -> dict[str, Weights]:
        """Other models that it trains. Releases store them, and the audit lists them apart."""
        return {}

    def summary(self) -> Json:
        return {}

    def settle(self) -> None:
        """Waits for the rollouts that it has left running."""

    def close(self) -> None:
        """Drops them instead."""

    @classmethod
    def group_size(cls, config: ConfigDict) -> int:
        return config.rollout.group_size

    @classmethod
    def tasks_for_step(cls, config: ConfigDict, is_first: bool) -> int:
        """The most that a step starts, for a budget."""
        return config.rollout.prompts

    @classmethod
    def needs_reward(cls, config: ConfigDict) -> bool:
        """If training does not, `reward` may be empty."""
        return not cls.reads_targets

    @classmethod
    def has_auxiliary_model(cls, config: ConfigDict) -> bool:
        return False

    @classmethod
    def learns_under_run(cls) -> bool:
        return cls.sample is not WeightRecipe.sample or not cls.served

    @classmethod
    def check_driver(cls, config: ConfigDict, is_served: bool) -> None:
        if is_served and (config.endpoint.url or not cls.served):
            return
        name, rollout, has_gate = (
            f"recipe={config.recipe}",
            config.rollout,
            config.gate.policy not in NO_GATE,
        )
        unread = [
            key
            for key in (
                "process.scorer",
                "rollout.shuffle_rewards",
                "rollout.whiten",
                "rollout.max_staleness",
            )
            if config[key]
        ]
        unread += ["rollout.advantage"] * (rollout.advantage != with_defaults({}).rollout.advantage)
        if is_served:
            refuse(
                (
                    config.train.epochs * config.train.minibatches > 1,
                    "A server takes exactly one step on each batch. Set train.epochs and "
                    "train.minibatches to 1.",
                ),
                (
                    has_gate and not config.data.eval_size,
                    f"gate.policy={config.gate.policy} needs tasks, but data.eval_size is 0.",
                ),
            )
        else:
            refuse(
                (config.endpoint.url, "A config with endpoint.url is for `reef-jax serve`."),
                (not cls.learns_under_run(), f"A config with {name} is for `reef-jax serve`."),
                (
                    has_gate,
                    "gate.policy judges the updates of `reef-jax serve`. `run` has no gate.",
                ),
                (
                    config.sampling.temperature == 0 and not cls.is_supervised,
                    "sampling.temperature=0 makes all replies to a prompt equal, so there is "
                    "nothing to compare. Use a positive temperature; eval.temperature sets "
                    "greedy evaluation.",
                ),
            )
            if cls.sample is WeightRecipe.sample:
                raise plugins.refusal(name, cls, "must define sample(self, weights, cursor)")
            plugins.check_takes(name, cls.sample, "self", "weights", "cursor")
            remembers = cls.remember is not WeightRecipe.remember
            if remembers != (cls.recall is not WeightRecipe.recall):
                cause = "must define both remember and recall, or a resume would reset its state"
                raise plugins.refusal(name, cls, cause)
        check_update(config)
        refuse(
            (
                unread and not cls.compares_groups,
                f"{''.join(unread[:1])} is for GRPO's groups. It works with no other recipe, such "
                f"as {name}.",
            ),
            (
                not config.loss.function
                and (config.loss.ratio == "likelihood") != cls.is_supervised,
                f"A supervised recipe and loss.ratio=likelihood go together, but {name} has "
                f"loss.ratio={config.loss.ratio}.",
            ),
            (
                config.agent.command and cls.is_supervised,
                f"{name} needs the tokens of our own agent. Unset agent.command; distil.logs can "
                "hold an outside agent's answers.",
            ),
            (
                config.agent.command
                and needs_engine(config)
                and not (rollout.agent and names_model(config)),
                "To be trained, agent.command needs rollout.agent=true, and {url} in its arguments "
                "or in agent.variables.",
            ),
        )
        cls.check(config)


class Update(NamedTuple):
    samples: list[Sample]  # Empty while only an auxiliary model learns.
    metrics: Metrics
    auxiliary: Mapping[str, TrainState] = {}
    also_read: Sequence[str] = ()  # Receipts, besides the batch's.


class ServedRecipe:
    """How records become ready to train on, and a ready batch becomes samples.

    Only process 0 has `records`, so whatever reads them must be marked `hosts.on_leader`.
    """

    learns_from: ClassVar[str] = "report"  # The kind of record that its batches hold, or inference.
    batch_size: int
    max_staleness: int
    auxiliary: Mapping[str, ScalarLearner] = {}

    def __init__(self, parts: Parts, records: Records) -> None:
        self.config, self.records = parts.config, records

    @classmethod
    def check_inputs(cls, config: ConfigDict) -> None:
        """Reads the files that the config names, before any weights are loaded."""

    def link(self, scenario: str) -> None:
        """Moves new records on, as far as they go without a judge."""

    @hosts.on_leader
    def judge(self, scenario: str, turns: Sequence[Record]) -> None:
        """A recipe with no judge gets only the turns that another has left behind."""
        self.records.advance(scenario, {turn.id: (Status.RECORDED, {}) for turn in turns})

    def sample(
        self,
        batch: Sequence[Record],
        step: int,
        policy: Scorer,
        auxiliary: Mapping[str, TrainState],
    ) -> Update:
        raise NotImplementedError


class HarnessRecipe(Recipe):
    """It proposes files. Most need only `step`, and what must last goes in `step.state`."""

    changes = "files"
    writes: ClassVar[Sequence[str]] = FILE_KINDS  # `search.kinds` must allow one of these.

    def step(self, step: Step) -> None:
        """An UnusableError that it raises is recorded as a proposal that was skipped."""
        raise NotImplementedError

    def first_cost(self, config: ConfigDict, selection: int) -> int:
        """Episodes up to the verdict on a first proposal, given the number in a selection pass."""
        return config.search.batch_size + 2 * selection

    def requests(self, config: ConfigDict) -> Sequence[str]:
        """Under `run`, each takes one step."""
        return ()

    def runs_code(self, config: ConfigDict) -> bool:
        """Whether the sandbox must work. By default, if it may write code."""
        return bool({"code", "loop"} & {*config.search.kinds} & {*self.writes})

    @classmethod
    def check_driver(cls, config: ConfigDict, is_served: bool) -> None:
        name = f"recipe={config.recipe}"
        if cls.step is HarnessRecipe.step:
            raise plugins.refusal(name, cls, "must define step(self, step)")
        plugins.check_takes(name, cls.step, "self", "step")
        refuse(
            (config.model.lora_rank, f"{name} trains no adapter. Set model.lora_rank=0."),
            (
                not {*cls.writes} & {*config.search.kinds},
                f"search.kinds leaves {name} no file to write.",
            ),
            (
                config.gate.baseline != "head",
                "A harness is always gated against the head. Set gate.baseline=head.",
            ),
        )
        cls.check(config)


def recipe_code(config: ConfigDict) -> contextlib.AbstractContextManager[None]:
    """Around a call of a recipe. A fault in a user's is given with its file and its line."""
    if ":" not in config.recipe:
        return contextlib.nullcontext()
    return plugins.blamed(f"recipe={config.recipe}", passing=(UserError, RunError, UnusableError))
