"""GRPO and its variants: sample a group for each prompt, and compare its members' rewards.

Dr. GRPO, DAPO, GSPO, RLOO, REINFORCE++ and CISPO are settings of this file and of the losses.
"""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core import hosts
from reef_jax.core.endpoint import Json
from reef_jax.core.errors import UserError
from reef_jax.core.records import Group, Metrics, Sample, Stream, Trajectory, Weights
from reef_jax.learning.advantages import (
    Advantage,
    has_spread,
    load_advantage,
    overlong_penalty,
    shuffled,
    whitened,
)
from reef_jax.recipes.base import refuse_pictures
from reef_jax.recipes.weights import process_rewards
from reef_jax.recipes.weights.base import GROUP_KEYS, Batch, Needs, WeightRecipe
from reef_jax.recipes.weights.process_rewards import ProcessRewards, RewardModel
from reef_jax.rollouts.curves import describe
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import Splits

if TYPE_CHECKING:
    from reef_jax.resources.run_models import RunModels


class Grpo(WeightRecipe):
    """Group relative policy optimisation (arXiv:2402.03300)."""

    keys = process_rewards.KEYS
    positive = ("prm.batch_size",)
    choices = {"process.mode": ("process", "stepwise", "blended", "outcome")}
    group_keys = GROUP_KEYS
    process: ProcessRewards | None = None

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        load_advantage(config)
        process_rewards.check(config)
        smallest = 1 if config.rollout.advantage == "reinforce" else 2
        if config.rollout.group_size < smallest:
            raise UserError(
                f"rollout.group_size={config.rollout.group_size}, but GRPO compares the replies to "
                "a prompt with each other. Use 2 or more."
            )

    def setup(self, models: "RunModels", splits: Splits, run: RunDirectory) -> None:
        if self.config.process.scorer:
            refuse_pictures("process.scorer", splits)
            self.process = process_rewards.build(self.config, models, run)
            self.inputs = {"prm.data": self.process.labelled_text()}

    def sample(self, weights: Weights, cursor: int) -> Batch:
        """Samples the next groups and gives each reply its advantage.

        Without staleness the batch depends only on the weights and the cursor, so a resume is
        exact.
        """
        rollout = self.config.rollout
        started = time.perf_counter()
        sampled = list[Group]()
        kept = list[Group]()
        # DAPO's dynamic sampling replaces the groups whose rewards are all equal.
        for _ in range(max(1, rollout.dynamic_rounds)):
            groups = self.draw(weights, cursor)
            sampled += groups
            cursor += len(groups)
            if rollout.dynamic_rounds:
                groups = [group for group in groups if has_spread(group.rewards)]
            kept += groups
            if len(kept) >= rollout.prompts:
                break
        kept = kept[: rollout.prompts]
        shuffler = np.random.default_rng([self.config.seed, Stream.REWARD_SHUFFLE, cursor])
        metrics = describe(sampled, time.perf_counter() - started)
        metrics["groups/shortfall"] = rollout.prompts - len(kept)
        rewards = [self._rewards(group, shuffler) for group in kept]
        if self.process:
            advantages, drift = self.process.advantages(kept, rewards)
            metrics |= drift
        else:
            advantages = self._advantages(kept, rewards)
        samples = []
        for number, group in enumerate(kept):
            samples += self._samples(number, group, advantages[number])
        if rollout.whiten:
            samples = whitened(samples)
        return Batch(samples, sampled, cursor, metrics)

    def _rewards(self, group: Group, shuffler: np.random.Generator) -> list[float | None]:
        """The group's rewards, shuffled among its members if this run is the control."""
        rewards = [self._shaped(trajectory) for trajectory in group.trajectories]
        return shuffled(rewards, shuffler) if self.config.rollout.shuffle_rewards else rewards

    def _shaped(self, trajectory: Trajectory) -> float | None:
        """The reward with DAPO's overlong penalty. An episode pays for its longest reply."""
        penalty = overlong_penalty(
            max((len(turn.token_ids) for turn in trajectory.turns), default=0),
            max_len=self.config.sampling.max_new_tokens,
            buffer=self.config.rollout.overlong_buffer,
            factor=self.config.rollout.overlong_factor,
        )
        return None if trajectory.reward is None else trajectory.reward + penalty

    @hosts.on_leader
    def _advantages(
        self, groups: Sequence[Group], rewards: Sequence[list[float | None]]
    ) -> list[list[Advantage]]:
        compute_advantages = load_advantage(self.config)
        return [
            compute_advantages(group_rewards, group.trajectories)
            for group, group_rewards in zip(groups, rewards, strict=True)
        ]

    def _samples(self, number: int, group: Group, advantages: Sequence[Advantage]) -> list[Sample]:
        samples = []
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
            is_masked = self.config.rollout.mask_truncated and trajectory.is_truncated
            mask = {"loss_mask": False} if is_masked or advantage is None else {}
            samples += trajectory.samples(group=number, advantage=advantage or 0.0, **mask)
        return samples

    def prepare(self, draw_curves: Callable[[int, Metrics], None]) -> None:
        if self.process:
            self.process.prepare(draw_curves)

    def auxiliary_models(self) -> dict[str, Weights]:
        scorer = self.process and self.process.scorer
        return {"prm": scorer.params} if isinstance(scorer, RewardModel) else {}

    def summary(self) -> Json:
        return self.process.summary() if self.process else {}

    @classmethod
    def needs(cls, config: ConfigDict) -> Needs:
        usual = super().needs(config)
        return usual._replace(
            tasks=usual.tasks * max(1, config.rollout.dynamic_rounds),
            auxiliary_model=config.process.scorer == "prm",
            unbudgeted_keys=("process.scorer",),
        )
