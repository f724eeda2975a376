"""Drives an outside agent's command line, with the harness rendered into a home of its own."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from reef_jax.core.errors import UserError
from reef_jax.core.http_endpoint import read_key
from reef_jax.core.records import Message
from reef_jax.rollouts.episodes import EndReason, Episode, Log, Verifier
from reef_jax.rollouts.harness import Harness
from reef_jax.sandbox import Sandbox, scratch_folder
from reef_jax.store.trees import write_folder

PLACEHOLDER = re.compile(r"\{(prompt|root|url|model|key)\}")


@dataclass(frozen=True)
class OutsideAgent:
    config: ConfigDict
    harness: Harness

    def check(self) -> None:
        settings = self.config.agent
        if Sandbox(self.config.sandbox).is_isolated:
            raise UserError(
                "agent.command must reach its model, and the sandbox has no network. Set "
                "sandbox.isolation=none if you trust that agent's own isolation."
            )
        if self.harness.loop:
            raise UserError("loop.py replaces the loop of our own agent, not agent.command's.")
        if not shutil.which(settings.command[0]):
            raise UserError(f"agent.command: there is no program {settings.command[0]}.")
        if any("{key}" in argument for argument in settings.command):
            raise UserError(
                "Other users can read a command's arguments. Put {key} in agent.variables."
            )
        if not self.config.endpoint.url and "{url}" in "".join(
            settings.command + settings.variables
        ):
            raise UserError("{url} needs endpoint.url. `reef-jax serve` gives a local model one.")
        if wrong := [each for each in settings.variables if not re.match(r"\w+=", each)]:
            raise UserError(f"agent.variables holds {wrong[0]!r}, which is not NAME=VALUE.")
        read_key(self.config.endpoint.key_variable)

    def run(
        self,
        messages: Sequence[Message],
        workspace: Path,
        *,
        seed: int,
        log: Log,
        verifier: Verifier | None = None,
    ) -> Episode:
        """Its standard output is its answer. It gets neither the seed nor the verifier."""
        settings, endpoint = self.config.agent, self.config.endpoint
        prompt = "\n\n".join(message["content"] for message in messages)  # It takes one text.
        key = read_key(endpoint.key_variable)
        log({"event": "message", "role": "user", "content": prompt})
        with scratch_folder() as root:
            renamed = {"rules.md": settings.rules_file}
            write_folder(root, {renamed.get(p, p): text for p, text in self.harness.files.items()})
            # A leading space keeps a prompt such as --help from being read as an option.
            as_argument = " " * prompt.startswith("-") + prompt.replace("\0", "")
            values = {"prompt": as_argument, "root": str(root), "key": key}
            values |= {"url": endpoint.url, "model": endpoint.model}

            def filled(template: str) -> str:
                return PLACEHOLDER.sub(lambda found: values[found[1]], template)

            program = os.path.abspath(shutil.which(settings.command[0]) or settings.command[0])
            pairs = (each.split("=", 1) for each in settings.variables)
            variables = {"HOME": str(root), "PATH": os.environ.get("PATH", "")}
            outcome = Sandbox(self.config.sandbox).run(
                [program, *map(filled, settings.command[1:])],
                workspace,
                stdin="" if "{prompt}" in "".join(settings.command) else prompt,
                seconds=settings.timeout,
                variables=variables | {name: filled(value) for name, value in pairs},
            )
        output, errors = (
            t.replace(key, "[key]") if key else t for t in (outcome.output, outcome.errors)
        )
        reason: EndReason = "crash" if outcome.exit_code or outcome.limit else "answer"
        episode = Episode(output.strip(), "timeout" if outcome.limit == "time" else reason)
        log({"event": "end", **episode.summary(), "exit_code": outcome.exit_code, "errors": errors})
        return episode
