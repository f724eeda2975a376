"""GRPO and its variants: sample a group for each prompt, and compare its members' rewards.

A recipe only gathers samples and computes advantages. Dr. GRPO, DAPO and GSPO are settings of this
file and of `learning.losses`.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Completion, Prompt, Sample, Stream
from reef_jax.learning.advantages import Advantage, has_spread, outcome_advantages, overlong_penalty
from reef_jax.model.decoder import Weights
from reef_jax.tasks.prompts import shuffled_slice
from reef_jax.weight_loop.process.steps import Process
from reef_jax.weight_loop.recipe import Gathered, Recipe
from reef_jax.weight_loop.rollouts import DrawGroups, Group, describe, sampling_settings


@dataclass(frozen=True)
class Grpo(Recipe):
    config: ConfigDict
    prompts: Sequence[Prompt]
    rollouts: DrawGroups
    process: Process | None = None

    def gather(self, weights: Weights, cursor: int) -> Gathered:
        """A function of the weights and the cursor alone, which is what makes a resume exact."""
        seed, rollout = self.config.seed, self.config.rollout
        settings, started = sampling_settings(self.config.sampling), time.perf_counter()
        sampled: list[Group] = []
        kept: list[Group] = []
        # DAPO's dynamic sampling replaces the groups that have nothing to teach.
        for _ in range(max(1, rollout.dynamic_rounds)):
            prompts = shuffled_slice(self.prompts, seed, cursor, rollout.prompts)
            seeds = (seed, Stream.ROLLOUT, cursor)
            groups = self.rollouts(weights, prompts, rollout.group_size, settings, seeds)
            cursor += len(prompts)
            sampled += groups
            kept += [g for g in groups if not rollout.dynamic_rounds or has_spread(g.rewards)]
            if len(kept) >= rollout.prompts:
                break
        kept = kept[: rollout.prompts]
        shuffler = np.random.default_rng([seed, Stream.REWARD_SHUFFLE, cursor])
        metrics = describe(sampled, time.perf_counter() - started)
        metrics["groups/shortfall"] = rollout.prompts - len(kept)
        rewards = [self._rewards(group, shuffler) for group in kept]
        if self.process:
            advantages, drift = self.process.advantages(kept, rewards)
            metrics |= drift
        else:
            advantages = [outcome_advantages(own, rollout.normalize_std) for own in rewards]
        samples = [s for at, own in enumerate(advantages) for s in self._samples(at, kept[at], own)]
        return Gathered(samples, sampled, cursor, metrics)

    def _rewards(self, group: Group, shuffler: np.random.Generator) -> list[float | None]:
        rewards = list(map(self._shaped, group.rewards, group.completions))
        if not self.config.rollout.shuffle_rewards:
            return rewards
        shuffled = iter(shuffler.permutation([r for r in rewards if r is not None]).tolist())
        return [None if reward is None else next(shuffled) for reward in rewards]

    def _samples(self, number: int, group: Group, advantages: Sequence[Advantage]) -> list[Sample]:
        replies, samples = group.samples(self.config.sampling.temperature), list[Sample]()
        for reply, pieces, advantage in zip(group.completions, replies, advantages, strict=True):
            is_masked = self.config.rollout.mask_truncated and reply.finish_reason == "length"
            mask: dict[str, Any] = {"loss_mask": False} if is_masked or advantage is None else {}
            samples += (
                replace(p, group=number, advantage=advantage or 0.0, **mask) for p in pieces
            )
        return samples

    def _shaped(self, reward: float | None, completion: Completion) -> float | None:
        penalty = overlong_penalty(
            len(completion.token_ids),
            max_len=self.config.sampling.max_new_tokens,
            buffer=self.config.rollout.overlong_buffer,
            factor=self.config.rollout.overlong_factor,
        )
        return None if reward is None else reward + penalty
