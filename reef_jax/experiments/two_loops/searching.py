"""A turn of the harness loop, on the weights of the arm's newest release."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from reef_jax.assembly.searching import Plan
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.experiments.two_loops.arm import Arm
from reef_jax.experiments.two_loops.meter import Meter, MeteredEndpoint
from reef_jax.harness_loop.runner import Grade, Job, Runner
from reef_jax.harness_loop.traces import Trace

logger = logging.getLogger(__name__)


class OverBudgetError(Exception):
    """These episodes would pass the budget, so none of them was run."""


@dataclasses.dataclass(frozen=True)
class CappedRunner(Runner):
    spend: Callable[[int], None]  # It may raise OverBudgetError.

    def __call__(self, jobs: Sequence[Job], grade: Grade | None = None) -> list[Trace]:
        self.spend(len(jobs))
        return super().__call__(jobs, grade)


def take_turn(arm: Arm, plan: Plan, proposer: Endpoint | None, until: int) -> None:
    """A step may pass `until`. One that would pass the whole budget is given up, and paid for."""
    search, journal, budget = arm.search, arm.search.journal, plan.config.two_loops.budget
    search.release()
    policy = arm.parts.engine.holding(arm.weights(search.history.newest()))
    log, meter, started = arm.open_log(), Meter(), Counter[str]()

    def spend(episodes: int) -> None:
        if arm.spent["rollouts"] + started["rollouts"] + episodes > budget:
            raise OverBudgetError
        started.update(rollouts=episodes)

    plain = plan.parts(
        MeteredEndpoint(proposer or policy, meter, "proposer"),
        MeteredEndpoint(policy, meter, "policy"),
    )
    parts = dataclasses.replace(plain, runner=CappedRunner(**vars(plain.runner), spend=spend))
    while arm.spent["rollouts"] < until and journal.last["step"] < plan.config.steps:
        if journal.last.get("is_given_up") or search.limit_reached():
            break
        started.clear()
        try:
            record = search.attempt(parts, search.next_request())
        except OverBudgetError:
            record = _given_up(journal.last)
        record["spent"] |= (cost := meter.read() | started)
        arm.log_step(log, "harness", record["metrics"], cost)
        journal.append(record)
        search.release()
        search.show_proposals(log.board, arm.step)
        logger.info("%d of %d rollouts: %s", arm.spent["rollouts"], budget, search.outcome())


def _given_up(last: Json) -> Json:
    nothing: Json = {"proposals": [], "release": None, "spent": {}, "metrics": {}, "scores": {}}
    return nothing | {"step": last["step"] + 1, "is_given_up": True}
