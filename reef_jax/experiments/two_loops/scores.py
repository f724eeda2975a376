"""Scores the arms' releases on tasks that neither loop sees, and compares them."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reef_jax.checkpoints.audit import audit
from reef_jax.core import hosts
from reef_jax.core.endpoint import Json
from reef_jax.core.records import Task
from reef_jax.core.releases import Release, content_id
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.schedule import ARMS, Kind, Phase
from reef_jax.experiments.two_loops.shares import START, Crossed
from reef_jax.loop.build_search import BuiltSearch
from reef_jax.loop.run_log import RunLog
from reef_jax.recipes import shipped_keys
from reef_jax.rollouts.sealed import compare_sides, evaluate_side, quoted_tasks, run_sealed
from reef_jax.rollouts.stored_evaluations import is_current
from reef_jax.rollouts.trials import Trials
from reef_jax.store.files import exists, read_json, write_json
from reef_jax.store.pictures import store_pictures
from reef_jax.store.run_directory import RunDirectory

logger = logging.getLogger(__name__)


class Version(NamedTuple):
    """A release, with the arm that stores its weights and its harness."""

    arm: Arm
    release: Release

    def __str__(self) -> str:
        return f"{self.arm.run.path.name} {self.release.id}"


@dataclass(frozen=True)
class ArmScores:
    """The held-out episodes of all arms. They are stored by content, so equal releases tie."""

    search: BuiltSearch
    home: RunDirectory
    families: Mapping[str, Sequence[Task]]  # sealed, and perhaps other.

    def summary(self, arm: Arm, phases: Sequence[Phase]) -> Json:
        """Returns the arm's `summary.json`. It also stores the episodes behind it."""
        first = arm.history.find("first")
        last = arm.result
        changes = {}
        for family in self.families:
            # An arm that takes no turn has the same result whatever the seed.
            if self.search.config.eval.before_from and not phases:
                self._borrow(family, Version(arm, last))
            sides = [self._side(family, Version(arm, release)) for release in (first, last)]
            name = f"evaluations/{family}.json"
            version = self.search.env.eval_version
            write_json(arm.run.path / name, {"sides": sides, "reward_version": version})
            own = {"eval_file": name, "curve": self._curve(arm, phases, family)}
            changes[family] = compare_sides(self.search.config, *sides) | own
        return {
            "steps": arm.step,
            "spent": arm.spent,
            **changes["sealed"],
            "other": changes.get("other"),
            "quoted_tasks": quoted_tasks(arm.tree(last), self.families),
            "release": last.id,
            "pending": last.pending,
            **audit(arm.run.weights, first, last).summary(),
        }

    def between(self, arms: Mapping[str, Arm]) -> dict[str, Json]:
        """Compares each pair of arms, task by task."""
        finals = {
            name: read_json(arm.run.path / "evaluations/sealed.json")["sides"][-1]
            for name, arm in arms.items()
        }
        pairs = {}
        for one, other in itertools.combinations(finals, 2):
            change = compare_sides(self.search.config, finals[one], finals[other])
            names = ("gain", "gain_interval", "p")
            pairs[f"{other} - {one}"] = {name: change[f"eval_{name}"] for name in names}
        return pairs

    def crossed(self, arms: Mapping[str, Arm]) -> Crossed:
        """Scores the starting harness and each that was found, with each set of weights."""

        def made_by(loop: Kind) -> dict[str, Version]:
            names = (name for name in arms if name == START or loop in ARMS[name])
            return {name: Version(arms[name], arms[name].result) for name in names}

        def task_scores(weights: Version, harness: Version) -> list[float | None]:
            side = self._side("sealed", weights, harness)
            scores = evaluate_side(self.search.config, side).task_scores()
            return [None if math.isnan(score) else score for score in scores]

        trained = made_by("weights")
        return {
            row: {name: task_scores(own, harness) for name, own in trained.items()}
            for row, harness in made_by("harness").items()
        }

    def _curve(self, arm: Arm, phases: Sequence[Phase], family: str) -> list[Json]:
        """Returns the costs and the score at the start and after each round. Plots them."""
        config = self.search.config
        first = arm.history.find("first")
        start = {"step": 0, "release": first.id, "spent": dict.fromkeys(arm.spent, 0)}
        ends = [turn for turn, phase in zip(arm.turns, phases, strict=True) if phase.ends_round]
        prefix = "eval" if family == "sealed" else f"eval/{family}"
        log = RunLog(config, arm.run)
        curve = []
        for turn in (start, *(ends or [start | {"release": arm.result.id}])):
            side = self._side(family, Version(arm, arm.history.find(turn["release"])))
            score = evaluate_side(config, side).report()
            names = [name for name in ("accuracy", "reward") if score.get(name) is not None]
            log.plot(turn["step"], {f"{prefix}/{name}": score[name] for name in names})
            curve.append({**turn["spent"], **score})
        return curve

    def _side(self, family: str, weights: Version, harness: Version | None = None) -> list[Json]:
        """Returns the episodes of these weights under that harness, which by default is their own.

        It runs them only if none are stored.
        """
        config = self.search.config
        env = self.search.env
        harness = harness or weights
        path = self._path(family, weights.release, harness.release)
        if not is_current(self.home, path, env.eval_version):
            tasks = self.families[family]
            logger.info(
                "Scoring the weights of %s under the harness of %s, on %d %s tasks.",
                weights,
                harness,
                len(tasks),
                family,
            )
            trials = Trials(config, weights.arm.endpoint(weights.release), env)
            tree = harness.arm.tree(harness.release)
            episodes = hosts.on_leader(run_sealed)(trials, [tree], tasks)
            write_json(path, store_pictures(self.home.path, episodes))
        return read_json(path)["sides"][0]

    def _borrow(self, family: str, version: Version) -> None:
        """Stores the episodes that the same arm has in `eval.before_from`, unless it has some."""
        release = version.release
        path = self._path(family, release, release)
        if exists(path):
            return
        other = RunDirectory.existing(self.search.config.eval.before_from)
        name = f"{version.arm.run.path.name}/evaluations/{family}.json"
        stored = other.first_evaluation_for(self.home, shipped_keys(), name)
        side = stored["sides"][0 if release.operation == "creation" else -1]
        write_json(path, stored | {"sides": [side]})

    def _path(self, family: str, weights: Release, harness: Release) -> Path:
        content = content_id(weights.weights, harness.files)[:16]
        return self.home.path / f"scores/{family}-{content}.json"
