"""GRPO and its variants: sample a group for each prompt, and compare its members' rewards.

A recipe only gathers samples and computes advantages. Dr. GRPO, DAPO and GSPO are settings of this
file and of `learning.losses`.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Completion, Metrics, Prompt, Sample
from reef_jax.core.seeds import Stream
from reef_jax.learning.advantages import group_advantages, has_spread, overlong_penalty
from reef_jax.model.policy import Weights
from reef_jax.tasks.prompts import deal
from reef_jax.weight_loop.rollouts import Group, Rollouts, sampling_settings


class Gathered(NamedTuple):
    samples: list[Sample]
    groups: list[Group]  # All that were sampled, trained on or not.
    cursor: int  # Prompts dealt since the run began.
    metrics: Metrics


@dataclass(frozen=True)
class Grpo:
    config: ConfigDict
    prompts: Sequence[Prompt]
    rollouts: Rollouts

    def gather(self, weights: Weights, cursor: int) -> Gathered:
        """A function of the weights and the cursor alone, which is what makes a resume exact."""
        seed, rollout = self.config.seed, self.config.rollout
        settings, started = sampling_settings(self.config.sampling), time.perf_counter()
        sampled: list[Group] = []
        kept: list[Group] = []
        # DAPO's dynamic sampling replaces the groups that have nothing to teach.
        for _ in range(max(1, rollout.dynamic_rounds)):
            prompts = deal(self.prompts, seed, cursor, rollout.prompts)
            seeds = (seed, Stream.ROLLOUT, cursor)
            groups = self.rollouts(weights, prompts, rollout.group_size, settings, seeds)
            cursor += len(prompts)
            sampled += groups
            kept += [g for g in groups if not rollout.dynamic_rounds or has_spread(g.rewards)]
            if len(kept) >= rollout.prompts:
                break
        kept = kept[: rollout.prompts]
        shuffler = np.random.default_rng([seed, Stream.REWARD_SHUFFLE, cursor])
        samples = [s for at, group in enumerate(kept) for s in self._samples(at, group, shuffler)]
        metrics = _describe(sampled, time.perf_counter() - started)
        metrics["groups/shortfall"] = rollout.prompts - len(kept)
        return Gathered(samples, sampled, cursor, metrics)

    def _samples(self, number: int, group: Group, shuffler: np.random.Generator) -> list[Sample]:
        rollout = self.config.rollout
        rewards = list(map(self._shaped, group.rewards, group.completions))
        if rollout.shuffle_rewards:
            scored = [reward for reward in rewards if reward is not None]
            shuffled = iter(shuffler.permutation(scored).tolist())
            rewards = [None if reward is None else next(shuffled) for reward in rewards]
        advantages = group_advantages(rewards, normalize_std=rollout.normalize_std)
        return [
            Sample(
                group=number,
                prompt_ids=group.prompt.ids,
                token_ids=completion.token_ids,
                behaviour_logp=completion.logprobs,
                temperature=self.config.sampling.temperature,
                advantage=advantage,
                loss_mask=reward is not None
                and not (rollout.mask_truncated and completion.finish_reason == "length"),
            )
            for completion, reward, advantage in zip(
                group.completions, rewards, advantages, strict=True
            )
        ]

    def _shaped(self, reward: float | None, completion: Completion) -> float | None:
        penalty = overlong_penalty(
            len(completion.token_ids),
            max_len=self.config.sampling.max_new_tokens,
            buffer=self.config.rollout.overlong_buffer,
            factor=self.config.rollout.overlong_factor,
        )
        return None if reward is None else reward + penalty


def _describe(groups: list[Group], seconds: float) -> Metrics:
    """Rewards are the verifier's, before any shaping or shuffling."""
    completions = [completion for group in groups for completion in group.completions]
    scored = [reward for group in groups for reward in group.rewards if reward is not None]
    lengths = [len(completion.token_ids) for completion in completions]
    rewards = {"reward/mean": np.mean(scored), "reward/std": np.std(scored)} if scored else {}
    metrics: dict[str, Any] = rewards | {
        "reward/unscored": len(completions) - len(scored),
        "length/mean": np.mean(lengths),
        "length/truncated": np.mean([c.finish_reason == "length" for c in completions]),
        "groups/no_spread": np.mean([not has_spread(group.rewards) for group in groups]),
        "tokens/sampled": sum(lengths),
        "time/sample": seconds,
        "speed/sampled_tokens_per_s": sum(lengths) / seconds,
    }
    return {name: float(value) for name, value in metrics.items()}
