"""One Meta-Harness iteration. It is thin on purpose: the proposer picks parents and changes."""

import contextlib
from dataclasses import dataclass, field

import pydantic

from reef_jax.agent.harness import CODE_KINDS, kind_of, load_harness
from reef_jax.harness_loop.meta_harness.history import Entry, History, frontier
from reef_jax.harness_loop.meta_harness.proposers import DraftTree, browse, inline
from reef_jax.harness_loop.patches import UnusableError
from reef_jax.harness_loop.runner import Job, Tree
from reef_jax.harness_loop.step import Proposal, Recipe, Step
from reef_jax.harness_loop.traces import shown
from reef_jax.judging.gate import Gate
from reef_jax.store.trees import changed_paths

SUMMARISE = "{traces}\n\nSum up in a few sentences what goes right and wrong in these episodes."
MOST_SUMMARISED = 8


@dataclass
class Population:
    setting: str = ""  # Under which its scores were taken.
    entries: list[Entry] = field(default_factory=list)


STORED = pydantic.TypeAdapter(Population)


def take_step(step: Step) -> None:
    population = STORED.validate_python(step.state)
    if population.setting != step.setting:
        population = Population(step.setting)
    history, entries = History(step.folder / "history"), population.entries
    history.keep_only(entries)
    _Round(step, history, entries).run()
    history.index(entries)
    step.state = STORED.dump_python(population, mode="json")
    step.metrics["candidates"] = len(entries)
    if (best := frontier(entries)["best"]) is not None:
        step.measure("score/best", [entries[best].mean])


@dataclass
class _Round:
    step: Step
    history: History
    entries: list[Entry]

    def run(self) -> None:
        step, settings, first_new = self.step, self.step.config.meta_harness, len(self.entries)
        step.least_episodes = len(step.selection_jobs(step.head))
        head = self._baseline("head", step.head)
        for folder in () if first_new else settings.baselines:
            self._baseline("baseline", load_harness(folder).files)
        if self._can_afford():
            visible = [head] if settings.incumbent_only else list(self.entries)
            try:
                drafts = (browse if settings.form == "browse" else inline)(
                    step, self.history, visible
                )
            except UnusableError as error:
                step.skip(error)
                drafts = []
            for draft in drafts:
                self._try(draft)
        self._choose(head, [e for e in self.entries[first_new:] if e is not head])

    def _can_afford(self) -> bool:
        return self.step.episodes_left >= self.step.least_episodes

    def _find(self, tree: Tree) -> Entry | None:
        kept = self.step.keep(tree)
        return next((entry for entry in self.entries if entry.tree == kept), None)

    def _baseline(self, name: str, tree: Tree) -> Entry:
        entry = self._find(tree)
        return entry or self._score(Entry(len(self.entries), self.step.number, name), tree)

    def _try(self, draft: DraftTree) -> None:
        step, told = self.step, draft.about.model_dump(exclude={"location"})
        told = {k: step.admit.without_keys(v) if isinstance(v, str) else v for k, v in told.items()}
        entry = Entry(len(self.entries), step.number, **told)
        try:
            tree = self._validated(draft)
        except UnusableError as error:
            entry.reason = step.admit.without_keys(str(error))
            step.skip(error, hypothesis=entry.hypothesis)
            self.entries.append(entry)
            self.history.add(entry, {}, [])
            return
        self._score(entry, tree)

    def _validated(self, draft: DraftTree) -> Tree:
        step = self.step
        if isinstance(draft.files, UnusableError):
            raise draft.files
        tree = step.admit(step.head, {**dict.fromkeys(step.head), **draft.files})
        if twin := self._find(tree):
            raise UnusableError(f"It is the same as candidate {twin.id}.")
        if not self._can_afford():
            raise UnusableError("search.budget has no room to score it.")
        if any(kind_of(path) in CODE_KINDS for path in changed_paths(step.head, tree)):
            [smoke] = step.run([Job(tree, step.tasks.train[0], "smoke")])
            if smoke.end_reason in ("crash", "timeout"):
                raise UnusableError(f"Its first episode failed. {smoke.feedback}")
        return tree

    def _score(self, entry: Entry, tree: Tree) -> Entry:
        step = self.step
        traces = step.run(step.selection_jobs(tree))
        scores = [trace.score for trace in traces]
        entry.tree, entry.scores = step.keep(tree), step.by_task(scores)
        entry.outcome = "incomplete" if None in scores else "scored"
        entry.cost = sum(trace.prompt_tokens for trace in traces) / len(traces)
        if step.config.meta_harness.history == "summaries":
            with contextlib.suppress(UnusableError):
                said = step.proposer.say(SUMMARISE.format(traces=shown(traces[:MOST_SUMMARISED])))
                entry.summary = step.admit.without_keys(said)
        self.entries.append(entry)
        self.history.add(entry, tree, step.by_task(traces))
        return entry

    def _choose(self, head: Entry, new: list[Entry]) -> None:
        """Only the best of the new candidates goes before the gate."""
        step, winner = self.step, frontier(new)["best"]
        trees = {e.id: step.open(e.tree) for e in self.entries if e.tree is not None}
        for entry in (entry for entry in new if entry.id in trees):
            tree, notes = trees[entry.id], {"entry": entry.id, "hypothesis": entry.hypothesis}
            parent = step.head if entry.parent is None else trees.get(entry.parent, step.head)
            if entry.id == winner:
                gate = Gate.from_config(step.config.gate, auto="mean")
                step.decide(tree, parent, gate, entry.scores, head.scores, **notes)
            else:
                reason = "outscored" if entry.outcome == "scored" else "some episodes have no score"
                notes |= {"candidate": entry.mean, "candidate_scores": entry.scores}
                step.proposals.append(Proposal("rejected", reason, parent, tree, notes))


RECIPE = Recipe(take_step, lambda config, selection: 2 * selection)
