"""The step that all recipes share: run the recipe, commit its record, release what it accepted.

A step builds on the newest release, even one that waits for review. Its record is written first,
and `release` and `log` may be repeated, so a crash anywhere loses nothing and doubles nothing.
"""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from reef_jax.agent.harness import kind_of, read_harness
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.errors import RunError
from reef_jax.core.releases import Release
from reef_jax.harness_loop.journal import COSTS, VERDICTS, Journal
from reef_jax.harness_loop.patches import Admission
from reef_jax.harness_loop.proposer import Proposer
from reef_jax.harness_loop.runner import Runner, Tree
from reef_jax.harness_loop.step import Proposal, Recipe, SearchTasks, Step
from reef_jax.harness_loop.traces import Trace
from reef_jax.judging.gate import Gate
from reef_jax.store.metrics import Board, MetricsLog
from reef_jax.store.releases import ReleaseHistory, folder_name
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import changed_paths, diff, open_tree, tree_id

MOST_STEPS_WITHOUT_PROPOSER = 3


@dataclass(frozen=True)
class Parts:
    """What `assembly` builds from a config."""

    recipe: Recipe
    tasks: SearchTasks
    runner: Runner
    proposer: Endpoint


class Search:
    def __init__(self, config: ConfigDict, run: RunDirectory, history: ReleaseHistory) -> None:
        self.config, self._run, self.history = config, run, history
        self.journal = Journal(run.searches / folder_name(history.scenario))

    def tree(self, release: Release) -> Tree:
        return read_harness(open_tree(self._run.files, release.files)).files

    def attempt(
        self, parts: Parts, request: str = "", reported: Sequence[Trace] | None = None
    ) -> Json:
        """The record of the next step, which is not yet committed."""
        started, journal, base = time.monotonic(), self.journal, self.history.newest()
        step = self._next_step(parts, base, request, reported)
        release: Json | None = None
        if self.config.search.frozen:
            step.training_traces()
        elif target := self._recheck(step, base):
            release = {"rollback": target.id}
        else:
            parts.recipe.step(step)
            accepted = [each for each in step.proposals if each.verdict == "accepted"]
            release = self._manifest(step, accepted[-1]) if accepted else None
        spent = step.spent + step.proposer.spent
        is_down = spent["proposer_faults"] and not spent["proposer_calls"]
        if is_down and journal.steps_without_proposer + 1 >= MOST_STEPS_WITHOUT_PROPOSER:
            raise RunError(
                f"The proposer has not answered in {MOST_STEPS_WITHOUT_PROPOSER} steps. "
                + " ".join(proposal.reason for proposal in step.proposals[-1:])
            )
        said = {"replies": step.proposer.replies, "proposer_log": step.proposer.events}
        told = {"request": request, "proposals": list(map(_described, step.proposals))}
        # A password has no shape to search for, so none of that step's replies is kept.
        texts = told | ({} if step.admit.saw_credential else said)
        return {
            "step": step.number,
            "recipe": self.config.recipe,
            "base": base.id,
            **_without_keys(texts, step.admit),
            "release": release,
            "least_episodes": step.least_episodes,
            "spent": dict(spent),
            "metrics": step.metrics | {"time/step": time.monotonic() - started},
            "scores": step.new_scores,
            "state": step.state,
        }

    def limit_reached(self) -> str | None:
        journal, limits = self.journal, self.config.search
        left = limits.budget - journal.spent["episodes"]
        if limits.budget and left < journal.last.get("least_episodes", 1):
            return "search.budget"
        is_stuck = 0 < limits.max_rejections <= journal.steps_without_release
        return "search.max_rejections" if is_stuck else None

    def outcome(self) -> str:
        verdicts = ("{verdict} ({reason:.200})".format(**p) for p in self.journal.last["proposals"])
        return " ".join("; ".join(verdicts).split()) or "no proposal"

    def release(self) -> Release | None:
        """Publishes what the last step accepted, unless the history has moved on since."""
        record, base = self.journal.last, self.history.newest()
        if not (wanted := record.get("release")) or record["base"] != base.id:
            return None
        if "rollback" in wanted:
            return self.history.restore(wanted["rollback"], "rollback")
        model = self._accepted_weights()
        kept = {"receipts": record.get("receipts", ()), "companions": model.companions}
        return self.history.publish("training", record["step"], model.weights, **kept, **wanted)

    def _accepted_weights(self) -> Release:
        """The newest release whose weights the gate has not turned down."""
        releases = self.history.newest_first()
        return next(r for r in releases if not r.pending or r.evidence.get("gate/accepted", True))

    def log(self, log: MetricsLog, *, prefix: str = "", **labels: str) -> None:
        """Writes the last step's line, curves and diffs."""
        journal, record = self.journal, self.journal.last
        verdicts = [proposal["verdict"] for proposal in record["proposals"]]
        metrics = {
            **record["metrics"],
            **{f"proposals/{verdict}": verdicts.count(verdict) for verdict in VERDICTS},
            **{f"proposals/{verdict}_total": journal.verdicts[verdict] for verdict in VERDICTS},
            **{f"spent/{cost}": journal.spent[cost] for cost in COSTS},
        }
        log.write_step(record["step"], metrics, prefix=prefix, **labels)
        self.show_proposals(log.board, record["step"], prefix)

    def show_proposals(self, board: Board, step: int, prefix: str = "") -> None:
        texts = ["{verdict} ({reason})\n{diff}".format(**p) for p in self.journal.last["proposals"]]
        if texts:
            board.show_text(step, f"{prefix}proposals", "\n".join(texts))

    def next_request(self) -> str:
        """Of those in the config, which take one step each."""
        requests = self.config.reefine.requests if self.config.recipe == "reefine" else ()
        return "".join(requests[self.journal.last["step"] :][:1])

    def _next_step(
        self, parts: Parts, base: Release, request: str, reported: Sequence[Trace] | None
    ) -> Step:
        journal, last = self.journal, self.journal.last
        number = last["step"] + 1
        return Step(
            config=self.config,
            number=number,
            head=self.tree(base),
            tasks=parts.tasks,
            runner=parts.runner,
            proposer=Proposer(self.config, parts.proposer, number),
            admit=Admission(self.config),
            # A server may be restarted with another recipe.
            state=copy.deepcopy(last["state"]) if last.get("recipe") == self.config.recipe else {},
            folder=journal.folder,
            files=self._run.files,
            weights=self._accepted_weights().weights.tensors_hash or "",
            episodes_before=journal.spent["episodes"],
            stored_scores=journal.scores,
            rejected=journal.rejected,
            request=request,
            reported=reported,
        )

    def _recheck(self, step: Step, base: Release) -> Release | None:
        """The release before the head, if it beats the head on fresh episodes."""
        every = self.config.search.recheck_every
        is_due = every and step.number % every == 0 and not step.request
        if not is_due or base.operation != "training" or base.pending:
            return None
        assert base.parent
        earlier, gate = self.history.find(base.parent), Gate.from_config(self.config.gate)
        gate = Gate() if gate.policy in ("always", "floor") else gate
        step.gate(self.tree(earlier), gate, reuse=False, recheck=earlier.id)
        if step.proposals[-1].verdict == "accepted":
            return earlier
        step.proposals.pop()  # No proposer wrote it, so none should be told that it failed.
        return None

    def _manifest(self, step: Step, proposal: Proposal) -> Json:
        assert proposal.tree is not None
        # Against the active tree, or code that still waits would go live with the next edit.
        active = self.tree(self.history.find("head"))
        kinds = set(map(kind_of, changed_paths(active, proposal.tree)))
        evidence = {"recipe": self.config.recipe, "reason": proposal.reason, **proposal.evidence}
        return {
            "files": step.keep(proposal.tree),
            "evidence": _without_keys(evidence, step.admit),
            "pending": bool(kinds & {"loop", *self.config.search.review_kinds}),
        }


def _described(proposal: Proposal) -> Json:
    tree, parent = proposal.tree, proposal.parent
    return {
        "verdict": proposal.verdict,
        "reason": proposal.reason,
        "parent": tree_id(parent),
        "tree": None if tree is None else tree_id(tree),
        "diff": "" if tree is None else diff(parent, tree),
        "evidence": proposal.evidence,
    }


def _without_keys(value: Any, admission: Admission) -> Any:
    match value:
        case str():
            return admission.without_keys(value.encode(errors="replace").decode())
        case dict():
            return {key: _without_keys(item, admission) for key, item in value.items()}
        case list() | tuple():
            return [_without_keys(item, admission) for item in value]
    return value
