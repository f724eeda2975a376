"""Scores releases on the sealed tasks and on the other family. No loop ever sees these scores."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reef_jax.assembly.searching import Plan
from reef_jax.checkpoints.audit import audit
from reef_jax.core.endpoint import Json
from reef_jax.core.records import Task
from reef_jax.core.releases import Release, content_id
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.schedule import Phase
from reef_jax.harness_loop.confirmation import compare, examine, quoted_tasks, report
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import Board

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examiner:
    plan: Plan
    folder: Path  # The arms share it, so equal content is scored once, and scores the same.
    families: Mapping[str, Sequence[Task]]  # sealed, and perhaps other.

    def side(self, arm: Arm, release: Release, family: str) -> list[Json]:
        path = self.folder / f"{family}-{content_id(release.weights, release.files)[:16]}.json"
        if not path.exists():
            tasks = self.families[family]
            logger.info("Scoring release %s on %d %s tasks.", release.id, len(tasks), family)
            runner = self.plan.parts(None, arm.parts.engine.holding(arm.weights(release))).runner
            write_json(path, examine(runner, [arm.search.tree(release)], tasks))
        return read_json(path)["sides"][0]

    def summary(self, arm: Arm, turns: Sequence[Phase]) -> Json:
        """The arm's `summary.json`. It also stores the episodes behind it, and draws its curve."""
        config, history = self.plan.config, arm.search.history
        first, last = (
            history.find("first"),
            history.find(arm.turns[-1]["release"] if turns else "first"),
        )
        changes = {}
        for family in self.families:
            sides = [self.side(arm, release, family) for release in (first, last)]
            path = arm.run.confirmations.with_name(f"{family}.json")
            write_json(path, {"sides": sides})
            stored = {"eval_file": path.relative_to(arm.run.path).as_posix()}
            changes[family] = compare(config, *sides) | stored
        start = {"step": 0, "release": first.id, "spent": dict.fromkeys(arm.spent, 0)}
        ends = (done for done, turn in zip(arm.turns, turns, strict=True) if turn.ends_round)
        curve, board = [], Board(arm.run.tensorboard)
        for done in (start, *ends):
            score = report(config, self.side(arm, history.find(done["release"]), "sealed"))
            board.draw(done["step"], {"eval/accuracy": score["accuracy"]})
            curve.append({**done["spent"], **score})
        return {
            "steps": arm.step,
            "spent": arm.spent,
            **changes["sealed"],
            "other": changes.get("other"),
            "curve": curve,
            "quoted_tasks": quoted_tasks(arm.search.tree(last), self.families),
            "release": last.id,
            "pending": last.pending,
            **audit(arm.run.weights, first, last).summary(),
        }

    def between(self, arms: Mapping[str, Arm]) -> dict[str, Json]:
        """Each pair of arms, task by task."""
        finals = {
            name: read_json(arm.run.confirmations.with_name("sealed.json"))["sides"][-1]
            for name, arm in arms.items()
        }
        pairs = {}
        for one, other in itertools.combinations(finals, 2):
            change = compare(self.plan.config, finals[one], finals[other])
            names = ("gain", "gain_interval", "p")
            pairs[f"{other} - {one}"] = {name: change[f"eval_{name}"] for name in names}
        return pairs
