"""`reef-jax agent`."""

import argparse
import contextlib
import functools
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from reef_jax.agent.logs import as_line
from reef_jax.cli.arguments import (
    Commands,
    add_command,
    add_config,
    add_release,
    chosen_release,
    printable,
)
from reef_jax.core.config import load_config
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Prompt, Task
from reef_jax.core.tool_format import with_calls_as_text
from reef_jax.tasks.rewards import load_reward


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "agent", agent)
    parser.add_argument("prompt", help="the task; /NAME TEXT uses the harness's command NAME")
    parser.add_argument("--workspace", metavar="D", help="the folder it may change (default: none)")
    parser.add_argument("--gold", help="the right answer, for the score and for check_answer")
    parser.add_argument(
        "--test", action="append", help="a hidden assert statement, in place of --gold; repeatable"
    )
    parser.add_argument("--log", metavar="F", help="append the trajectory, as JSON Lines")
    parser.add_argument(
        "--json", action="store_true", help="print the answer, the ending and costs"
    )
    add_config(parser, default="agent")
    add_release(parser)


def agent(options: argparse.Namespace) -> None:
    """Give a task to the tool-using agent, and print its answer."""
    config, release = load_config(options.config, options.overrides), chosen_release(options)
    if not options.prompt.strip():
        raise UserError("The prompt is empty.")
    if options.workspace and not Path(options.workspace).is_dir():
        raise UserError(f"--workspace={options.workspace} is not a folder.")
    verifier = None
    if options.gold is not None or options.test:
        name = "code" if options.test and config.reward == "math" else config.reward
        reward, origin = load_reward(name, config.sandbox), "--test" if options.test else "--gold"
        task = Task(options.prompt, options.gold or "", {"tests": options.test}, origin)
        reward.check_golds([task])
        verifier = functools.partial(reward.check, Prompt(task, ()))
    from reef_jax.assembly.agents import open_agent
    from reef_jax.sandbox.processes import scratch_folder

    with contextlib.ExitStack() as stack:
        file = (
            stack.enter_context(open(options.log, "a", encoding="utf-8")) if options.log else None
        )
        chosen = stack.enter_context(open_agent(config, options.workdir, release))
        workspace = Path(options.workspace or stack.enter_context(scratch_folder())).resolve()

        def log(event: dict[str, Any]) -> None:
            if file:
                print(as_line(event), end="", file=file, flush=True)
            _show(event)

        messages = [{"role": "user", "content": chosen.harness.expand(options.prompt)}]
        episode = chosen.run(messages, workspace, seed=config.seed, log=log, verifier=verifier)
        score = {"reward": verifier(episode.answer).score} if verifier else {}
        if score:
            log({"event": "score", **score})
    print(json.dumps(episode.summary() | score) if options.json else episode.answer)
    if episode.end_reason != "answer":
        raise RunError(f"The agent did not finish: {episode.end_reason}.")


def _show(event: dict[str, Any]) -> None:
    if event.get("role") in ("assistant", "tool") or event.get("errors"):
        text = event.get("errors") or with_calls_as_text(event)
        print(
            f"{event.get('role', 'errors')}:\n{textwrap.indent(printable(text), '  ')}",
            file=sys.stderr,
        )
