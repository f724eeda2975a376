"""Our agent: propose, run a tool, read the result, correct. Only the transcript grows."""

import itertools
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from reef_jax.agent import own_loop, text_calls
from reef_jax.agent.episodes import Ending, Episode, Log, Verifier
from reef_jax.agent.harness import Harness
from reef_jax.agent.toolbox import Toolbox
from reef_jax.agent.tools import Tool
from reef_jax.agent.transcript import Transcript
from reef_jax.core.endpoint import Endpoint, Json
from reef_jax.core.records import Checked, Message, with_system_prompt
from reef_jax.core.reply_format import arguments_of, as_plain_chat
from reef_jax.sandbox.processes import Sandbox

logger = logging.getLogger(__name__)
_first_crashes: dict[str, Ending] = {}  # By cause.

INSTRUCTION = "Use the tools where they help. When you are done, give the answer with no tool call."
CATALOG = "Skills, which read_skill opens:"
REMIND_AT = (3, 5, 8)
REMINDER = "\n\nYou have made this same call {} times in a row. Try something else, or answer."


@dataclass(frozen=True)
class ToolAgent:
    config: ConfigDict
    endpoint: Endpoint
    harness: Harness
    extra_tools: Sequence[Tool] = ()
    read_only: Sequence[str] = ()  # Folders of the workspace.

    def run(
        self,
        messages: Sequence[Message],
        workspace: Path,
        *,
        seed: int,
        log: Log,
        verifier: Verifier | None = None,
    ) -> Episode:
        settings, harness = self.config.agent, self.harness
        sandbox = Sandbox(self.config.sandbox, self.read_only)
        deadline = time.monotonic() + settings.timeout
        toolbox = Toolbox(
            harness, sandbox, workspace.resolve(), deadline, verifier, self.extra_tools
        )
        tools = toolbox.tools(settings.tools)
        if settings.inline_skills:
            tools.pop("read_skill", None)
            toolbox.skills_read += harness.skills
        transcript = Transcript(
            self.config, harness.preferences, self.endpoint, tools, seed, deadline, log
        )
        for opening in with_system_prompt(messages, self._system_prompt(tools)):
            transcript.add(opening)
        given = len(transcript.messages)
        try:
            if harness.loop:
                ending = own_loop.drive(harness.loop, transcript, sandbox)
            else:
                ending = self._drive(transcript)
        except Ending as early:
            ending = early
        if ending.reason == "crash":
            _warn_once(ending)
        done = transcript.messages[given:], transcript.replies, toolbox.skills_read
        episode = Episode(ending.answer, ending.reason, *done, ending.errors)
        errors = {"errors": ending.errors} if ending.errors else {}
        log({"event": "end", **episode.summary(), **errors})
        return episode

    def opening(self) -> tuple[list[Message], list[Json]]:
        """The system messages and the tool schemas that an episode with a verifier is given."""
        sandbox = Sandbox(self.config.sandbox)
        toolbox = Toolbox(self.harness, sandbox, Path(), 0.0, lambda answer: Checked(None))
        tools = toolbox.tools(self.config.agent.tools)
        is_text = self.config.agent.tool_format == "text"
        system = with_system_prompt([], self._system_prompt(tools))
        return system, [] if is_text else [tool.schema() for tool in tools.values()]

    def _drive(self, transcript: Transcript) -> Ending:
        is_text, tools = self.config.agent.tool_format == "text", transcript.tools
        made: list[object] = []
        while True:
            if is_text:
                reply = transcript.ask(as_plain_chat(transcript.messages, ()))
            else:
                reply = transcript.ask(transcript.messages, [t.schema() for t in tools.values()])
            message, calls = reply.message(), reply.tool_calls
            if is_text:
                message["content"], calls = text_calls.read_text_calls(reply.text, tools)
            transcript.add(message)
            if not calls:
                return Ending("length" if reply.finish_reason == "length" else "answer", reply.text)
            for call in calls:
                made.append((call["function"]["name"], arguments_of(call)))
                repeats = sum(1 for _ in itertools.takewhile(made[-1].__eq__, reversed(made)))
                transcript.call(call, REMINDER.format(repeats) * (repeats in REMIND_AT))

    def _system_prompt(self, tools: Mapping[str, Tool]) -> str:
        settings, skills = self.config.agent, self.harness.skills.values()
        catalog = [CATALOG, *(f"- {skill.name}: {skill.description}" for skill in skills)]
        parts = [
            self.config.data.system_prompt or (INSTRUCTION if tools else ""),
            text_calls.instructions(tools) if settings.tool_format == "text" else "",
            self.harness.rules,
            "\n".join(catalog) if "read_skill" in tools else "",
            *(skill.body for skill in skills if settings.inline_skills),
        ]
        return "\n\n".join(filter(None, parts))


def _warn_once(ending: Ending) -> None:
    cause = "\n".join(ending.errors.strip().splitlines()[-2:])
    if _first_crashes.setdefault(cause, ending) is ending:  # One step, so threads cannot race.
        logger.warning("The harness's loop.py crashed, so its episode has no answer:\n%s", cause)
