"""Scores an episode, by the run's reward or by the task's own checker, and words the feedback."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ml_collections import ConfigDict

from reef_jax.agent.episodes import Episode
from reef_jax.core.errors import UserError
from reef_jax.core.records import Checked, Prompt, Task
from reef_jax.sandbox import bubblewrap
from reef_jax.sandbox.processes import Sandbox
from reef_jax.tasks.rewards import Reward

ENDINGS = {
    "length": "The reply was cut off, because it was too long.",
    "step_limit": "It reached its limit of steps without an answer.",
    "context": "It filled the context without an answer.",
    "timeout": "It ran out of time.",
    "crash": "It crashed.",
}


def starting_files(task: Task) -> dict[str, str]:
    files = task.columns.get("files") or {}
    if not isinstance(files, Mapping):
        raise UserError(f"{task.origin}: `files` must map relative paths to text.")
    # A data set gives each row the paths of all rows, with None for those that it lacks.
    files = {path: text for path, text in files.items() if text is not None}
    for path, text in files.items():
        parts = PurePosixPath(path).parts
        if not parts or {"/", "//", ".."} & set(parts) or "\0" in path or not isinstance(text, str):
            raise UserError(f"{task.origin}: {path!r:.80} must be a relative path to text.")
    return files


@dataclass
class Grader:
    config: ConfigDict
    reward: Reward

    def __post_init__(self) -> None:
        if (limit := self.config.search.scorer_timeout) < self.reward.timeout:
            self.reward = replace(self.reward, timeout=limit, timeout_key="search.scorer_timeout")

    def check(self, tasks: Sequence[Task]) -> None:
        with_checker = [task for task in tasks if task.columns.get("checker")]
        self.reward.check_golds([task for task in tasks if not task.columns.get("checker")])
        for task in tasks:
            starting_files(task)
        for task in with_checker:
            try:
                compile(task["checker"], "checker", "exec", dont_inherit=True)
            except (SyntaxError, TypeError, ValueError) as error:
                raise UserError(f"{task.origin}: its checker is not Python: {error}.") from error
        if with_checker:
            Sandbox(self.config.sandbox).check()

    def __call__(self, task: Task, episode: Episode, workspace: Path) -> tuple[float | None, str]:
        ending = f"{ENDINGS.get(episode.end_reason, '')} {episode.errors}".strip()
        if episode.end_reason not in ("answer", "length"):
            return 0.0, ending
        if checker := task.columns.get("checker"):
            return self._run_checker(checker, episode.answer, workspace)
        score, note = self.verify(task, episode.answer)
        if score is not None and score >= self.config.eval.pass_reward:
            return score, "Right."
        verdict = "Unscored." if score is None else f"Score {score:g}." if score else "Wrong."
        gold = f"The right answer is {task.answer}." if task.answer else ""
        return score, " ".join(filter(None, [verdict, ending, note, gold]))

    def verify(self, task: Task, answer: str) -> Checked:
        return self.reward.check(Prompt(task, ()), answer)

    def _run_checker(self, checker: str, answer: str, workspace: Path) -> tuple[float, str]:
        # It passes only by reaching its end, and -I keeps the agent's files from being imported.
        proof = secrets.token_hex()
        program = f"exec({checker!r}, {{'answer': {answer!r}}})\nprint({proof!r})"
        argv = [str(bubblewrap.interpreter()), "-I", "-"]
        outcome = Sandbox(self.config.sandbox).run(argv, workspace, stdin=program)
        if proof in outcome.output:
            return 1.0, "Right."
        cause = outcome.errors.strip().rpartition("\n")[2][:300] or outcome.limit or "no reason"
        return 0.0, f"Wrong. The checker says: {cause}"
