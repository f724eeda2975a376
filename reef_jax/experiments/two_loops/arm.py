"""One arm: a run directory in which the two trainers take turns, in one release history.

A turn starts from the newest release and ends by writing its own file, so a restart goes on with
the first turn that has none: a search from its journal, and training from its checkpoint.
"""

from reef_jax.agent.harness import read_harness
from reef_jax.core import hosts
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.releases import Release
from reef_jax.experiments.two_loops.meter import COSTS
from reef_jax.loop.publishing import Publisher
from reef_jax.loop.run_log import Report
from reef_jax.recipes.harness.journal import Journal
from reef_jax.resources.run_models import RunModels
from reef_jax.rollouts.trials import Tree
from reef_jax.store.files import read_json, write_json
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import open_tree


class Arm:
    """An arm's releases and finished turns, and the steps and costs of each of its two loops."""

    def __init__(self, run: RunDirectory, models: RunModels) -> None:
        self.run = run
        self.history = run.releases()
        self.publisher = Publisher.of_models(run, models)
        self._models = models
        self.turns = self._read_turns()
        # Each has `step` and `spent`. Checkpoints hold the one, and the journal the other.
        self.trained: Json = self.turns[-1]["trained"] if self.turns else {"step": 0, "spent": {}}
        self.searched = self.read_journal()

    @property
    def step(self) -> int:
        """The steps of both loops together."""
        return self.searched["step"] + self.trained["step"]

    @property
    def spent(self) -> Json:
        """The costs of both loops together."""
        searched = self.searched["spent"]
        trained = self.trained["spent"]
        return {cost: searched.get(cost, 0) + trained.get(cost, 0) for cost in COSTS}

    @property
    def result(self) -> Release:
        """The release that the arm ended with, whatever was promoted or rolled back since."""
        if self.turns:
            return self.history.find(self.turns[-1]["release"])
        releases = hosts.on_leader(self.history.all)()
        given = (each for each in releases if each.operation == "training")
        return next(given, self.history.find("first"))

    @hosts.on_leader
    def read_journal(self) -> Json:
        return journal_totals(Journal(self.run))

    def tree(self, release: Release) -> Tree:
        return read_harness(hosts.on_leader(open_tree)(self.run.files, release.files)).files

    def endpoint(self, release: Release) -> Endpoint:
        """Returns an endpoint on the shared engine that samples from the release's weights."""
        trained = self.publisher.load(release.weights) if release.weights.tensors_hash else {}
        return self._models.endpoint.holding(self._models.base | trained)

    def own_report(self, report: Report, loop: str) -> Report:
        """Returns one loop's report with the arm's step number and the arm's costs."""
        totals = {f"spent/{name}": so_far for name, so_far in self.spent.items()}
        metrics = report.metrics | totals
        return report._replace(step=self.step, metrics=metrics, labels={"loop": loop})

    def end_turn(self, loop: str) -> None:
        turn = {
            "loop": loop,
            "step": self.step,
            "release": self.history.newest().id,
            "spent": self.spent,
            "trained": self.trained,
        }
        self.turns.append(turn)
        write_json(self.run.turns / f"{len(self.turns):04d}.json", turn)

    @hosts.on_leader
    def _read_turns(self) -> list[Json]:
        return [read_json(path) for path in sorted(self.run.turns.glob("*.json"))]


def journal_totals(journal: Journal) -> Json:
    """Returns a search's steps and costs, in the form of `Arm.searched`."""
    return {"step": journal.steps, "spent": dict(journal.spent)}
