"""Our agent: propose, run a tool, read the result, correct. Only the transcript grows.

A fenced block of Python or shell is a call, since that is what a small model writes unprompted.
"""

import itertools
import logging
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ml_collections import ConfigDict

from reef_jax.core.endpoint import ChatReply, ChatRequest, Endpoint, Json
from reef_jax.core.errors import RunError, is_about_context
from reef_jax.core.records import Message, with_system_prompt
from reef_jax.core.reply_format import (
    arguments_of,
    as_plain_chat,
    describe_tools,
    read_calls,
    tool_call,
)
from reef_jax.rollouts import own_loop
from reef_jax.rollouts.episodes import Ending, Episode, Log, Verifier
from reef_jax.rollouts.harness import Harness, Preferences
from reef_jax.rollouts.tools import Tool, Toolbox, run_call, users_tools
from reef_jax.sandbox import Sandbox

FENCE = re.compile(r"^```(python|py|sh|bash|shell)[ \t]*\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = {"python": "python", "shell": "sh"}


def _python_tool(tools: Mapping[str, Tool]) -> str:
    return "run_tests" if "run_tests" in tools and "python" not in tools else "python"


def instructions(tools: Mapping[str, Tool]) -> str:
    languages = " or ".join(f"```{FENCED[name]}" for name in FENCED if name in tools)
    others = [tool.schema() for name, tool in tools.items() if name not in FENCED]
    fenced = f"To run code, write it in a {languages} block. You will be shown what it prints."
    if _python_tool(tools) == "run_tests":
        others = [schema for schema in others if schema["function"]["name"] != "run_tests"]
        languages, fenced = (
            "python",
            f"{fenced * bool(languages)} A ```python block gets tested.".strip(),
        )
    return "\n".join([fenced] * bool(languages) + ([describe_tools(others)] if others else []))


def read_text_calls(text: str, tools: Mapping[str, Tool]) -> tuple[str, list[Json]]:
    """The text to keep, and its calls.

    After a block, a small model invents its output, and later believes that over the real one. So
    the text ends with the first block that runs.
    """
    if tools and (tagged := read_calls(text, [tool.schema() for tool in tools.values()])[1]):
        return text, tagged
    for block in FENCE.finditer(text):
        if (name := _python_tool(tools) if block[1].startswith("py") else "shell") in tools:
            return text[: block.end()], [
                tool_call(name, {"command" if name == "shell" else "code": block[2]})
            ]
    return text, []


@dataclass
class Transcript:
    config: ConfigDict
    preferences: Preferences
    endpoint: Endpoint
    tools: Mapping[str, Tool]
    seed: int
    deadline: float
    log: Log
    messages: list[Message] = field(default_factory=list)
    replies: list[ChatReply] = field(default_factory=list)
    waited: float = 0.0  # Seconds, for the model.

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.log({"event": "message", **message})

    def ask(
        self,
        messages: Sequence[Message],
        schemas: Sequence[Json] = (),
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        required_tools: Sequence[str] = (),
    ) -> ChatReply:
        sampling, preferences = self.config.sampling, self.preferences
        if len(self.replies) >= _least(self.config.agent.max_steps, preferences.max_steps):
            raise Ending("step_limit")
        temperatures = (temperature, preferences.temperature, sampling.temperature)
        request = ChatRequest(
            list(messages),
            schemas,
            max_tokens=_least(sampling.max_new_tokens, preferences.max_tokens, max_tokens),
            temperature=next(each for each in temperatures if each is not None),
            seed=self.seed + len(self.replies),
            required_tools=required_tools,
            **configured_sampling(self.config),
        )
        asked_at = time.monotonic()
        try:
            future = self.endpoint.submit(request)
            self.replies.append(future.result(max(0.0, self.deadline - time.monotonic())))
        except TimeoutError as error:
            future.cancel()
            # An endpoint that never answered says nothing about the harness.
            if not self.replies:
                raise RunError("The model did not answer within agent.timeout.") from error
            raise Ending("timeout") from error
        except Exception as error:
            if is_about_context(error):
                raise Ending("context", "", str(error)) from error
            raise
        finally:
            self.waited += time.monotonic() - asked_at
        return self.replies[-1]

    def call(self, call: Json, note: str = "") -> str:
        result = run_call(self.tools, call) + note
        self.add({"role": "tool", "tool_call_id": call.get("id", ""), "content": result})
        if time.monotonic() >= self.deadline:
            raise Ending("timeout")
        return result


def configured_sampling(config: ConfigDict) -> Json:
    """The fields of a request that the config sets. A URL knows nothing of the config."""
    sampling, thinking = config.sampling, config.data.thinking
    return {
        "top_p": sampling.top_p if sampling.top_p < 1 else None,
        "top_k": sampling.top_k or None,
        "min_tokens": sampling.min_new_tokens or None,
        "stop": sampling.stop,
        "template_options": {} if thinking == "auto" else {"enable_thinking": thinking == "on"},
    }


def _least(*limits: int | None) -> int:
    return min(filter(None, limits))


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
    must_call: bool = False  # Every reply is a call, so one of its tools must end the episode.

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
            harness, sandbox, workspace.resolve(), deadline, verifier, self._own_tools()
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
        is_starved = transcript.waited > settings.timeout / 2
        episode = Episode(
            ending.answer,
            ending.reason,
            *done,
            ending.errors,
            transcript.messages[:given],
            is_starved,
        )
        errors = {"errors": ending.errors} if ending.errors else {}
        log({"event": "end", **episode.summary(), **errors})
        return episode

    def opening(self) -> tuple[list[Message], list[Json]]:
        """The system messages and the tool schemas that an episode is given."""
        sandbox = Sandbox(self.config.sandbox)
        toolbox = Toolbox(self.harness, sandbox, Path(), 0.0, extra=self._own_tools())
        tools = toolbox.tools(self.config.agent.tools)
        is_text = self.config.agent.tool_format == "text"
        system = with_system_prompt([], self._system_prompt(tools))
        return system, [] if is_text else [tool.schema() for tool in tools.values()]

    def _own_tools(self) -> list[Tool]:
        return [*users_tools(self.config), *self.extra_tools]

    def _drive(self, transcript: Transcript) -> Ending:
        is_text, tools = self.config.agent.tool_format == "text", transcript.tools
        made: list[tuple[str, object]] = []
        while True:
            if is_text:
                reply = transcript.ask(as_plain_chat(transcript.messages, ()))
            else:
                schemas = [tool.schema() for tool in tools.values()]
                required = _not_repeated(tools, made) if self.must_call else ()
                reply = transcript.ask(transcript.messages, schemas, required_tools=required)
            message, calls = reply.message(), reply.tool_calls
            if is_text:
                message["content"], calls = read_text_calls(reply.text, tools)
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
            instructions(tools) if settings.tool_format == "text" else "",
            self.harness.rules,
            "\n".join(catalog) if "read_skill" in tools else "",
            *(skill.body for skill in skills if settings.inline_skills),
        ]
        return "\n\n".join(filter(None, parts))


def _not_repeated(names: Iterable[str], made: Sequence[tuple[str, object]]) -> list[str]:
    """A small model goes in circles, so a tool whose last call was a repeat sits out one reply."""
    repeated = made[-1][0] if made and made[-1] in made[:-1] else None
    return [name for name in names if name != repeated]


def _warn_once(ending: Ending) -> None:
    cause = "\n".join(ending.errors.strip().splitlines()[-2:])
    if _first_crashes.setdefault(cause, ending) is ending:  # One step, so threads cannot race.
        logger.warning("The harness's loop.py crashed, so its episode has no answer:\n%s", cause)
