"""One arm: a run directory in which the two loops take turns, in one release history.

A turn starts from the newest release and ends by writing its own file, so a restart goes on with
the first turn that has none: a search from its journal, and training from its checkpoint.
"""

from collections.abc import Mapping
from typing import Any

from reef_jax.assembly.parts import Parts
from reef_jax.core.endpoint import Json
from reef_jax.core.releases import Release
from reef_jax.experiments.two_loops.meter import COSTS
from reef_jax.harness_loop.search import Search
from reef_jax.model.decoder import Weights
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import MetricsLog
from reef_jax.store.run_directory import RunDirectory
from reef_jax.weight_loop.publishing import Publisher


class Arm:
    def __init__(self, run: RunDirectory, parts: Parts, search: Search) -> None:
        self.run, self.parts, self.search = run, parts, search
        self.publisher = Publisher(run, parts.model.policy, parts.identity)
        self.turns = [read_json(path) for path in sorted(run.turns.glob("*.json"))]
        # What the weight loop has done. Its checkpoints hold this, and the search has its journal.
        self.trained: Json = self.turns[-1]["trained"] if self.turns else {"step": 0, "spent": {}}

    @property
    def step(self) -> int:
        return self.search.journal.last["step"] + self.trained["step"]

    @property
    def spent(self) -> dict[str, Any]:
        searched = self.search.journal.spent
        return {cost: searched[cost] + self.trained["spent"].get(cost, 0) for cost in COSTS}

    def weights(self, release: Release) -> Weights:
        stored = release.weights
        return self.parts.base | (self.publisher.load(stored) if stored.tensors_hash else {})

    def open_log(self) -> MetricsLog:
        """It drops the lines of steps that were logged, but not committed."""
        return MetricsLog(self.run.metrics_file, self.run.tensorboard, resume_after=self.step)

    def log_step(self, log: MetricsLog, loop: str, metrics: Json, cost: Mapping[str, Any]) -> None:
        totals = {
            f"spent/{name}": so_far + cost.get(name, 0) for name, so_far in self.spent.items()
        }
        log.write_step(self.step + 1, metrics | totals, loop=loop)

    def end_turn(self, loop: str) -> None:
        release = self.search.history.newest().id
        turn = {"loop": loop, "step": self.step, "release": release, "spent": self.spent}
        self.turns.append(turn | {"trained": self.trained})
        write_json(self.run.turns / f"{len(self.turns):04d}.json", self.turns[-1])
