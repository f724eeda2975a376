"""Samples and scores groups of replies, for training and for evaluation alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.records import Completion, Metrics, Prompt, Request, Sample, SamplingSettings
from reef_jax.learning.advantages import has_spread
from reef_jax.model.decoder import Weights
from reef_jax.model.hosts.calls import share_out
from reef_jax.sampling.sampler import Sampler
from reef_jax.tasks.rewards import Reward


class Group(NamedTuple):
    """The replies to one dealing of a prompt. Two tasks with the same text stay two groups."""

    prompt: Prompt
    completions: list[Completion]
    rewards: list[float | None]
    pieces: Sequence[list[Sample]] = ()  # Of episodes, each of which may have many turns.

    def samples(self, temperature: float) -> list[list[Sample]]:
        """Each reply's, with no advantage yet."""
        return list(self.pieces) or [
            [Sample(0, self.prompt.ids, reply.token_ids, reply.logprobs, temperature, 0.0)]
            for reply in self.completions
        ]


# (weights, prompts, group size, settings, seed) -> scored groups
DrawGroups = Callable[
    [Weights, Sequence[Prompt], int, SamplingSettings, tuple[int, ...]], list[Group]
]


def sampling_settings(sampling: ConfigDict) -> SamplingSettings:
    return SamplingSettings(
        sampling.max_new_tokens,
        sampling.min_new_tokens,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.stop,
    )


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    reward: Reward

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
    ) -> list[Group]:
        replies = sample_groups(self.sampler, weights, prompts, size, settings, seed)
        texts = [
            (prompt, r.text) for prompt, own in zip(prompts, replies, strict=True) for r in own
        ]
        rewards = share_out(self.reward.of_all, texts)
        return list(map(Group, prompts, replies, _in_groups(rewards, size)))


def sample_groups(
    sampler: Sampler,
    weights: Weights,
    prompts: Sequence[Prompt],
    size: int,
    settings: SamplingSettings,
    seed: tuple[int, ...],
) -> list[list[Completion]]:
    requests = [
        Request(prompt.ids, settings, (*seed, place, member))
        for place, prompt in enumerate(prompts)
        for member in range(size)
    ]
    return _in_groups(sampler.generate(weights, requests), size)


def _in_groups(flat: list[Any], size: int) -> list[list[Any]]:
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def describe(groups: Sequence[Group], seconds: float) -> Metrics:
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
