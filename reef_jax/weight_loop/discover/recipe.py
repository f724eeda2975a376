"""One step of discovery: pick parents, sample and verify children, and favour the best of them."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from reef_jax.core.endpoint import Json, Scorer
from reef_jax.core.records import Metrics, Prompt, Sample, Stream, Task
from reef_jax.learning import advantages
from reef_jax.learning.scorer import query_for
from reef_jax.model.decoder import Weights
from reef_jax.model.hosts.calls import share_out
from reef_jax.sampling.sampler import Sampler
from reef_jax.store.files import write_text
from reef_jax.weight_loop.discover.archive import Archive, State, Visit
from reef_jax.weight_loop.discover.authors import Author, Draft
from reef_jax.weight_loop.discover.problem import Attempt, Problem
from reef_jax.weight_loop.recipe import Gathered, Memory, Recipe
from reef_jax.weight_loop.rollouts import Group, describe, sample_groups, sampling_settings


def as_state(
    problem: Problem, name: str, attempt: Attempt, parent: State | None, summary: str
) -> State:
    assert attempt.score is not None
    ancestors = (parent.id, *parent.ancestors) if parent else ()
    key, value = hashlib.sha256(attempt.result.encode()).hexdigest(), problem.sign * attempt.score
    return State(name, value, ancestors, key, attempt.solution, attempt.message, summary)


@dataclass
class Discover(Recipe):
    config: ConfigDict
    problem: Problem
    author: Author
    archive: Archive
    render: Callable[[Task], Prompt]
    sampler: Sampler
    reference: Scorer
    folder: Path  # For the best solution.
    has_had_spread: bool = False

    def gather(self, weights: Weights, cursor: int) -> Gathered:
        config, problem, started = self.config, self.problem, time.perf_counter()
        settings, size = config.discover, config.rollout.group_size
        parents = [state for state in self.archive.states if not state.ancestors]
        if settings.reuse:
            parents = self.archive.pick(config.rollout.prompts, settings.exploration)
        prompts = [
            self.render(Task(self.author.prompt(p), origin=f"State {p.id}")) for p in parents
        ]
        seed, sampling = (config.seed, Stream.ROLLOUT, cursor), sampling_settings(config.sampling)
        replies = sample_groups(self.sampler, weights, prompts, size, sampling, seed)
        flat = [
            (parent, reply) for parent, own in zip(parents, replies, strict=True) for reply in own
        ]
        drafts = self.author.drafts(flat, cursor)
        attempts = share_out(problem.attempts, [draft.text for draft in drafts])
        rewards = np.reshape(list(map(problem.reward, attempts)), (len(parents), size)).tolist()
        groups = list(map(Group, prompts, replies, rewards))
        samples, shaping = self._samples(groups)
        self._record([parent for parent, _ in flat], drafts, attempts, cursor)
        metrics = describe(groups, time.perf_counter() - started) | shaping
        metrics |= {
            "discover/best": problem.sign * self.archive.best.value,
            "discover/valid": float(np.mean([attempt.score is not None for attempt in attempts])),
            "discover/malformed": float(np.mean([draft.text is None for draft in drafts])),
            "discover/archive": len(self.archive.states),
            "discover/rollouts": self.archive.total_visits,
        }
        return Gathered(samples, groups, cursor + len(parents), metrics)

    def _samples(self, groups: Sequence[Group]) -> tuple[list[Sample], Metrics]:
        config = self.config
        if not config.optimizer.learning_rate:  # The controls need no gradient.
            return [], {}
        # If all are constant one stays, with no advantage, so that the KL term still acts.
        kept = [group for group in groups if advantages.has_spread(group.rewards)]
        has_had_spread = self.has_had_spread or bool(kept)
        kept = kept or list(groups[:1])
        samples, gains, betas = list[Sample](), list[float](), []
        for number, group in enumerate(kept):
            rewards = [reward or 0.0 for reward in group.rewards]
            betas.append(advantages.entropic_beta(rewards))
            is_mixed = advantages.has_spread(rewards)
            gains += (advantages.entropic_advantages(rewards, betas[-1]) * is_mixed).tolist()
            samples += (
                replace(p, group=number) for [p] in group.samples(config.sampling.temperature)
            )
        metrics = {"discover/beta": float(np.median(betas))}
        gaps = [np.zeros(len(sample.token_ids)) for sample in samples]
        # At the starting weights the gaps are only rounding, which Adam would scale up.
        if config.discover.kl_coef and has_had_spread:
            scores = self.reference(list(map(query_for, samples)))
            gaps = [s.behaviour_logp - r.logp for s, r in zip(samples, scores, strict=True)]
        self.has_had_spread = has_had_spread
        shaped, metrics["discover/kl"] = advantages.with_centred_kl(
            gains, gaps, config.discover.kl_coef
        )
        return [
            replace(s, advantage=a.tolist()) for s, a in zip(samples, shaped, strict=True)
        ], metrics

    def _record(
        self,
        parents: Sequence[State],
        drafts: Sequence[Draft],
        attempts: Sequence[Attempt],
        cursor: int,
    ) -> None:
        visits = []
        for at, (parent, draft, attempt) in enumerate(zip(parents, drafts, attempts, strict=True)):
            is_valid, name = attempt.score is not None, f"{cursor}.{at}"
            child = (
                as_state(self.problem, name, attempt, parent, draft.summary) if is_valid else None
            )
            visits.append(Visit(parent, child))
        settings = self.config.discover
        self.archive.update(visits, children=settings.children, capacity=settings.capacity)
        write_text(self._best_file, self.archive.best.solution)

    @property
    def _best_file(self) -> Path:
        return self.folder / ("best.py" if self.problem.is_program else "best.json")

    def remember(self) -> Memory:
        return Memory(asdict(self.archive) | {"has_had_spread": self.has_had_spread})

    def recall(self, memory: Memory) -> None:
        self.has_had_spread = memory.notes.pop("has_had_spread", True)
        self.archive = Archive(**memory.notes)
        self.archive.states = [State(**state) for state in memory.notes["states"]]

    def summary(self) -> Json:
        problem, best = self.problem, self.archive.best
        write_text(self._best_file, best.solution)
        again = problem.attempt(self._best_file.read_bytes().decode(), is_stored=True)
        if again.score is not None:
            write_text(self.folder / "best_result.json", again.result)
        return {
            "seed_score": problem.sign * self.archive.states[0].value,
            "best_score": problem.sign * best.value,
            "best_score_again": again.score,  # A program that draws random numbers may differ.
            "best_file": self._best_file.name,
            "rollouts": self.archive.total_visits,
        }
