"""The tools of one episode: those that the config allows, less those that the harness turns off."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reef_jax.agent.episodes import Ending, Verifier
from reef_jax.agent.extensions import Extension
from reef_jax.agent.files import Workspace
from reef_jax.agent.harness import Harness
from reef_jax.agent.tools import Tool, ToolError
from reef_jax.sandbox.processes import Finished, Sandbox

CODE_TOOLS = {"shell", "python"}


def runs_code(allowed: Sequence[str], harness: Harness) -> bool:
    names = {*(CODE_TOOLS & set(allowed)), *(each.name for each in harness.extensions)}
    kept = harness.preferences.tools
    return bool(harness.loop or (names if kept is None else names & set(kept)))


@dataclass
class Toolbox:
    harness: Harness
    sandbox: Sandbox
    workspace: Path
    deadline: float
    verifier: Verifier | None = None
    extra: Sequence[Tool] = ()  # The caller's own, which replace built-in ones of their names.
    skills_read: list[str] = field(default_factory=list)

    def tools(self, allowed: Sequence[str]) -> dict[str, Tool]:
        built_in = [
            *Workspace(self.workspace, self.sandbox.read_only).tools(),
            Tool("shell", "Runs a shell command.", {"command": "string"}, ["command"], self._shell),
            Tool(
                "python",
                "Runs Python, and returns what it prints.",
                {"code": "string"},
                ["code"],
                self._python,
            ),
        ]
        if self.harness.skills:
            use, parameters = (
                "Returns a skill, or one of its files.",
                {"name": "string", "file": "string"},
            )
            built_in.append(Tool("read_skill", use, parameters, ["name"], self._read_skill))
        if self.verifier:
            use = "Scores a final answer before you give it."
            built_in.append(
                Tool("check_answer", use, {"answer": "string"}, ["answer"], self._check)
            )
            use = "Runs the task's hidden tests on a program. If all pass, it is your answer."
            built_in.append(Tool("run_tests", use, {"code": "string"}, ["code"], self._test))
        own = [
            Tool(
                e.name,
                e.description,
                e.parameters,
                e.required,
                functools.partial(self._extension, e),
            )
            for e in self.harness.extensions
        ]
        kept = self.harness.preferences.tools
        tools = [tool for tool in built_in if tool.name in allowed] + own + list(self.extra)
        return {tool.name: tool for tool in tools if kept is None or tool.name in kept}

    def _seconds(self) -> float:
        return max(0.001, min(self.sandbox.settings.seconds, self.deadline - time.monotonic()))

    def _shell(self, command: str) -> str:
        # Through a pipe, since an argument has a size limit and cannot hold a NUL.
        argv = ["/bin/sh", "-c", 'eval "$(cat)"']
        return _report(
            self.sandbox.run(argv, self.workspace, stdin=command, seconds=self._seconds())
        )

    def _python(self, code: str) -> str:
        return _report(self.sandbox.python(code, self.workspace, seconds=self._seconds()))

    def _extension(self, extension: Extension, /, **arguments: Any) -> str:
        return self._python(extension.program(arguments))

    def _read_skill(self, name: str, file: str = "SKILL.md") -> str:
        if name not in self.harness.skills:
            raise ToolError(f"The skills are {', '.join(self.harness.skills)}.")
        folder = f"skills/{name}/"
        own = {
            p.removeprefix(folder): t for p, t in self.harness.files.items() if p.startswith(folder)
        }
        if file not in own:
            raise ToolError(f"The files of {name} are {', '.join(own)}.")
        if name not in self.skills_read:
            self.skills_read.append(name)
        return self.harness.skills[name].body if file == "SKILL.md" else own[file]

    def _check(self, answer: str) -> str:
        assert self.verifier
        score, note = self.verifier(answer)
        return (
            "That answer cannot be scored." if score is None else f"Score: {score:g} {note}".strip()
        )

    def _test(self, code: str) -> str:
        assert self.verifier
        score, note = self.verifier(code)
        if score is not None and score >= 1:
            raise Ending("answer", code)
        return note or "It does not pass."


def _report(outcome: Finished) -> str:
    ending = (
        f"[stopped at the limit on {outcome.limit}]"
        if outcome.limit
        else f"[exit code {outcome.exit_code}]"
    )
    return "\n".join(filter(None, [outcome.output.rstrip(), outcome.errors.rstrip(), ending]))
