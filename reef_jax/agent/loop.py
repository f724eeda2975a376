"""Our agent: propose, run a tool, read the result, correct. Only the transcript grows."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from reef_jax.agent import text_calls
from reef_jax.agent.episodes import EndReason, Episode, Log
from reef_jax.agent.harness import Harness
from reef_jax.agent.toolbox import Toolbox, Verifier
from reef_jax.agent.tools import Tool, run_call
from reef_jax.core.endpoint import ChatReply, ChatRequest, Endpoint, Json
from reef_jax.core.errors import ContextError, EndpointError, RunError
from reef_jax.core.records import Message
from reef_jax.core.tool_format import arguments_of, as_plain_chat
from reef_jax.sandbox.processes import Sandbox

INSTRUCTION = "Use the tools where they help. When you are done, give the answer with no tool call."
CATALOG = "Skills, which read_skill opens:"
REMIND_AT = (3, 5, 8)
REMINDER = "\n\nYou have made this same call {} times in a row. Try something else, or answer."


@dataclass(frozen=True)
class ToolAgent:
    config: ConfigDict
    endpoint: Endpoint
    harness: Harness

    def run(
        self,
        messages: Sequence[Message],
        workspace: Path,
        *,
        seed: int,
        log: Log,
        verifier: Verifier | None = None,
    ) -> Episode:
        settings, sandbox = self.config.agent, Sandbox(self.config.sandbox)
        deadline = time.monotonic() + settings.timeout
        toolbox = Toolbox(self.harness, sandbox, workspace.resolve(), deadline, verifier)
        tools = toolbox.tools(settings.tools)
        transcript: list[Message] = []
        replies: list[ChatReply] = []
        made: list[object] = []

        def add(message: Message) -> None:
            transcript.append(message)
            log({"event": "message", **message})

        def end(reason: EndReason, answer: str = "") -> Episode:
            episode = Episode(answer, reason, transcript[given:], replies, toolbox.skills_read)
            log({"event": "end", **episode.summary()})
            return episode

        for opening in (*self._system(tools), *messages):
            add(opening)
        given = len(transcript)
        for step in range(min(settings.max_steps, self.harness.preferences.max_steps or 10**9)):
            reply = self._ask(transcript, tools, seed + step, deadline)
            if not isinstance(reply, ChatReply):
                return end(reply)
            replies.append(reply)
            message, calls = reply.message(), reply.tool_calls
            if settings.tool_format == "text":
                message["content"], calls = text_calls.read_text_calls(reply.text, tools)
            add(message)
            if not calls:
                return end("length" if reply.finish_reason == "length" else "answer", reply.text)
            for call in calls:
                made.append((call["function"]["name"], arguments_of(call)))
                repeats = sum(1 for _ in itertools.takewhile(made[-1].__eq__, reversed(made)))
                result = run_call(tools, call) + REMINDER.format(repeats) * (repeats in REMIND_AT)
                add({"role": "tool", "tool_call_id": call.get("id", ""), "content": result})
                if time.monotonic() >= deadline:
                    return end("timeout")
        return end("step_limit")

    def _system(self, tools: Mapping[str, Tool]) -> list[Json]:
        skills = [f"- {s.name}: {s.description}" for s in self.harness.skills.values()]
        parts = [
            self.config.data.system_prompt or (INSTRUCTION if tools else ""),
            text_calls.instructions(tools) if self.config.agent.tool_format == "text" else "",
            self.harness.rules,
            "\n".join([CATALOG, *skills]) if "read_skill" in tools else "",
        ]
        content = "\n\n".join(filter(None, parts))
        return [{"role": "system", "content": content}] if content else []

    def _ask(
        self, transcript: list[Message], tools: Mapping[str, Tool], seed: int, deadline: float
    ) -> ChatReply | EndReason:
        sampling, preferences = self.config.sampling, self.harness.preferences
        is_text = self.config.agent.tool_format == "text"
        request = ChatRequest(
            as_plain_chat(transcript, ()) if is_text else list(transcript),
            [] if is_text else [tool.schema() for tool in tools.values()],
            max_tokens=min(sampling.max_new_tokens, preferences.max_tokens or 10**9),
            temperature=sampling.temperature
            if preferences.temperature is None
            else preferences.temperature,
            seed=seed,
        )
        try:
            future = self.endpoint.submit(request)
            return future.result(max(0.0, deadline - time.monotonic()))
        except ContextError:
            return "context"
        except EndpointError as error:
            if error.is_about_context:
                return "context"
            raise
        except TimeoutError as error:
            future.cancel()
            # An endpoint that never answered says nothing about the harness.
            if transcript[-1]["role"] != "tool":
                raise RunError("The model did not answer within agent.timeout.") from error
            return "timeout"
