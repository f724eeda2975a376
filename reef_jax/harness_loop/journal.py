"""One record for each step of a search. Writing it commits the step, with the recipe's state."""

from collections import Counter
from pathlib import Path

from reef_jax.core.endpoint import Json
from reef_jax.store.files import read_json, write_json

SHOWN_REJECTED = 25
COSTS = (
    *("episodes", "dropped_episodes"),
    *("policy_calls", "policy_prompt_tokens", "policy_completion_tokens"),
    *("proposer_calls", "proposer_prompt_tokens", "proposer_completion_tokens", "proposer_faults"),
)
VERDICTS = ("accepted", "rejected", "skipped")


class Journal:
    """Holds the last record, and running totals of the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last: Json = {"step": 0}
        self.spent: Counter[str] = Counter()
        self.verdicts: Counter[str] = Counter()
        self.scores: dict[str, float] = {}
        self.rejected: list[Json] = []
        self.steps_without_release = self.steps_without_proposer = 0
        for path in sorted(folder.glob("step-*.json")):
            self._take(read_json(path))

    def append(self, record: Json) -> None:
        write_json(self.folder / f"step-{record['step']:06d}.json", record)
        self._take(record)

    def _take(self, record: Json) -> None:
        proposals, spent = record["proposals"], Counter[str](record["spent"])
        self.last = record
        self.spent.update(spent)
        self.verdicts.update(proposal["verdict"] for proposal in proposals)
        self.scores |= record["scores"]
        self.rejected += (proposal for proposal in proposals if proposal["verdict"] == "rejected")
        del self.rejected[:-SHOWN_REJECTED]
        self.steps_without_release = 0 if record["release"] else self.steps_without_release + 1
        if spent["proposer_calls"]:
            self.steps_without_proposer = 0
        elif spent["proposer_faults"]:
            self.steps_without_proposer += 1
