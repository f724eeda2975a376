"""`reef-jax bench`."""

import argparse
import json
from typing import Any

from ml_collections import ConfigDict

from reef_jax.assembly.launched import on_launched_hosts
from reef_jax.cli.arguments import Commands, add_command, add_config
from reef_jax.core.config import load_config
from reef_jax.core.errors import UserError


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "bench", bench)
    add_config(parser, default="benchmark")
    parser.add_argument("--steps", type=int, default=3, help="timed steps after the warm-up")
    parser.add_argument(
        "--tasks", metavar="F", help="take the prompts from this file's first tasks"
    )
    parser.add_argument(
        "--prompt_tokens", type=int, default=96, help="length of the random prompts used otherwise"
    )
    parser.add_argument(
        "--random_weights", action="store_true", help="use model.name's shape, with no download"
    )
    parser.add_argument(
        "--clients", type=int, default=0, help="time the server instead, with 1 and with N clients"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def bench(options: argparse.Namespace) -> None:
    """Time whole GRPO steps, or the server, on this machine."""
    if min(options.steps, options.prompt_tokens) < 1:
        raise UserError("--steps and --prompt_tokens must be at least 1.")
    if options.tasks and options.random_weights:
        raise UserError("--tasks needs a tokenizer, which --random_weights does not download.")
    if options.clients < 0 or (options.clients and options.random_weights):
        raise UserError("--clients must be at least 1, and needs a real model's tokenizer.")
    config = load_config(options.config, options.overrides)
    measure = _measure_server if options.clients else _measure_step
    report = on_launched_hosts(lambda: measure(config, options))
    if options.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        print(f"{name:<26}{value:.4g}" if isinstance(value, float) else f"{name:<26}{value}")


def _measure_step(config: ConfigDict, options: argparse.Namespace) -> dict[str, Any]:
    from reef_jax.bench.step import measure

    return measure(
        config,
        steps=options.steps,
        tasks=options.tasks,
        prompt_tokens=options.prompt_tokens,
        random_weights=options.random_weights,
    )


def _measure_server(config: ConfigDict, options: argparse.Namespace) -> dict[str, Any]:
    from reef_jax.bench.serving import measure

    return measure(config, clients=options.clients, rounds=options.steps, tasks=options.tasks)
