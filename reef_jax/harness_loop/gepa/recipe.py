"""One GEPA iteration: a merge if one is due, or else a reflection tested on a minibatch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic

from reef_jax.harness_loop.gepa.crossover import Merge, find_merge, telling_tasks
from reef_jax.harness_loop.gepa.fronts import Candidate, best, choose_parent
from reef_jax.harness_loop.gepa.reflection import components, reflect
from reef_jax.harness_loop.patches import UnusableError
from reef_jax.harness_loop.runner import Job, Tree
from reef_jax.harness_loop.step import Proposal, Recipe, Step
from reef_jax.judging.gate import Gate


@dataclass
class Pool:
    setting: str = ""  # Under which its scores were taken.
    candidates: list[Candidate] = field(default_factory=list)
    iteration: int = 0
    draws: tuple[int, ...] = ()  # The state of the one generator.
    epoch_start: tuple[int, ...] = ()  # Its state when this epoch was shuffled.
    epoch: int = -1
    is_fresh: bool = False  # The last iteration archived a reflection.
    merges_due: int = 0
    merges_accepted: int = 0
    merges_tried: list[Merge] = field(default_factory=list)


STORED = pydantic.TypeAdapter(Pool)


def take_step(step: Step) -> None:
    archive = STORED.validate_python(step.state)
    if archive.setting != step.setting:
        archive = Pool(step.setting)
    draws = _generator(archive.draws) if archive.draws else random.Random(step.config.seed)
    _Iteration(step, archive, draws).run()
    archive.iteration, archive.draws = archive.iteration + 1, draws.getstate()[1]
    step.state = STORED.dump_python(archive, mode="json")
    step.metrics["score/best"] = archive.candidates[best(archive.candidates)].mean
    step.metrics["candidates"] = len(archive.candidates)


def _generator(state: tuple[int, ...]) -> random.Random:
    draws = random.Random()
    draws.setstate((random.Random.VERSION, state, None))
    return draws


@dataclass
class _Iteration:
    step: Step
    archive: Pool
    draws: random.Random

    def run(self) -> None:
        step, archive = self.step, self.archive
        if self._head() is None:
            self._archive(step.head, [])
        if step.episodes_left <= 0:
            return
        is_due, archive.is_fresh = archive.is_fresh and archive.merges_due, False
        if is_due and (merge := find_merge(archive.candidates, archive.merges_tried, self.draws)):
            self._merge(merge)
            return
        try:
            self._mutate()
        except UnusableError as error:
            step.skip(error)

    def _mutate(self) -> None:
        step, archive, settings = self.step, self.archive, self.step.config.gepa
        number = choose_parent(archive.candidates, settings.parent, self.draws)
        parent, tasks = archive.candidates[number], [step.tasks.train[i] for i in self._minibatch()]
        tree, draw = step.open(parent.tree), f"step {step.number}"
        before = step.run([Job(tree, task, draw) for task in tasks])
        step.measure("score/train", [trace.score for trace in before])
        evidence = [trace for trace in before if trace.end_reason != "fault"]
        evidence += step.reported or ()
        bar = step.config.eval.pass_reward
        if settings.skip_perfect and all(t.score is not None and t.score >= bar for t in evidence):
            raise UnusableError("The parent already solves its minibatch.")
        paths = components(step, tree)
        if settings.components == "round_robin":
            paths, parent.cursor = [paths[parent.cursor]], (parent.cursor + 1) % len(paths)
        patch = {path: reflect(step, tree, path, evidence) for path in paths}
        is_rerun = not settings.skip_unchanged and {**tree, **patch} == tree
        child = tree if is_rerun else step.admit(tree, patch)
        after = step.run([Job(child, task, draw) for task in tasks])
        sides = ([[trace.score] for trace in side] for side in (after, before))
        passed, test = Gate("mean")(*sides)
        if not passed:
            reason = "minibatch: {wins} won, {losses} lost, {ties} tied".format(**test)
            step.proposals.append(Proposal("rejected", reason, tree, child, {"parents": [number]}))
            return
        archive.is_fresh = True
        archive.merges_due += archive.merges_accepted < settings.merges
        self._put_forward(child, [number])

    def _merge(self, merge: Merge) -> None:
        step, archive, parents = self.step, self.archive, [merge.first, merge.second]
        archive.merges_tried.append(merge)
        one, other = (archive.candidates[at] for at in parents)
        chosen, child = telling_tasks(one, other, self.draws), step.open(merge.tree)
        jobs = step.selection_jobs(child, [step.tasks.select[at] for at in chosen])
        scores = step.by_task(step.scores(jobs, reuse=step.config.gepa.cache))
        ties_pass = Gate("mean", margin=-1e-9)
        if all(ties_pass(scores, [p.scores[at] for at in chosen]).accepted for p in (one, other)):
            archive.merges_due -= 1
            archive.merges_accepted += 1
            self._put_forward(child, parents)
        else:
            reason, tree = "merge: worse than a parent", step.open(one.tree)
            step.proposals.append(Proposal("rejected", reason, tree, child, {"parents": parents}))

    def _minibatch(self) -> list[int]:
        archive, size, count = (
            self.archive,
            self.step.config.gepa.minibatch,
            len(self.step.tasks.train),
        )
        epoch, start = divmod(archive.iteration * size, count + -count % size)
        is_new = epoch > archive.epoch
        if is_new:
            archive.epoch, archive.epoch_start = epoch, self.draws.getstate()[1]
        order = list(range(count))
        (self.draws if is_new else _generator(archive.epoch_start)).shuffle(order)
        order += [order[-1 - extra % count] for extra in range(-count % size)]
        return order[start : start + size]

    def _put_forward(self, child: Tree, parents: list[int]) -> None:
        """It stays in the archive whatever the gate says."""
        step, head, new = self.step, self._head(), self._archive(child, parents)
        assert head
        gate = Gate.from_config(step.config.gate, auto="mean")
        parent = step.open(self.archive.candidates[parents[0]].tree)
        if child == step.head:
            step.skip("It is the head again.", parents=parents)
        else:
            step.decide(child, parent, gate, new.scores, head.scores, parents=parents)

    def _archive(self, tree: Tree, parents: Sequence[int]) -> Candidate:
        step, candidates = self.step, self.archive.candidates
        spent = step.episodes_before + step.spent["episodes"]
        scores = step.by_task(step.scores(step.selection_jobs(tree), reuse=step.config.gepa.cache))
        cursor = max((candidates[at].cursor for at in parents), default=0)
        candidates.append(Candidate(step.keep(tree), list(parents), scores, cursor, spent))
        return candidates[-1]

    def _head(self) -> Candidate | None:
        kept: Any = self.step.keep(self.step.head)
        same = [candidate for candidate in self.archive.candidates if candidate.tree == kept]
        return max(same, key=lambda candidate: candidate.mean, default=None)


RECIPE = Recipe(take_step, lambda config, selection: 2 * (selection + config.gepa.minibatch))
