"""`reef-jax eval`."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from reef_jax.assembly.launched import on_launched_hosts
from reef_jax.cli.arguments import Commands, add_command, add_config, add_release, chosen_release
from reef_jax.core.config import load_config, with_overrides
from reef_jax.core.config_values import HARNESS_RECIPES
from reef_jax.core.errors import UserError
from reef_jax.store.run_directory import RunDirectory


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "eval", evaluate)
    add_config(parser)
    add_release(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def evaluate(options: argparse.Namespace) -> None:
    """Score a model or a release on the held-out tasks: accuracy and pass@k, with intervals."""
    release = chosen_release(options)
    if options.config:
        config = load_config(options.config, options.overrides)
    elif options.workdir:
        config = with_overrides(RunDirectory.existing(options.workdir).config(), options.overrides)
    else:
        raise UserError("Give --config, or --workdir to use that run's config.")
    report = on_launched_hosts(lambda: _report(config, options.workdir, release))
    if options.json:
        print(json.dumps(report))
        return
    for label, own in {"": report, **report.get("other_sets", {})}.items():
        counts = f"{own['tasks']} tasks, {own['samples']} sample(s) each"
        print(f"{label}: " * bool(label) + f"{counts}, with 95% intervals:")
        for name, value in own.items():
            if isinstance(value, float):
                print(f"  {name:<11}{with_interval(own, name)}")


def _report(config: ConfigDict, workdir: str | None, release: str) -> dict[str, Any]:
    if config.recipe in HARNESS_RECIPES:
        from reef_jax.assembly import searching

        return searching.evaluate(config, workdir, release)
    from reef_jax.assembly import training

    return training.evaluate(config, workdir, release).report()


def with_interval(figures: Mapping[str, Any], name: str) -> str:
    interval = figures.get(f"{name}_interval")
    return f"{figures[name]:.3f}" + (" [{:.3f}, {:.3f}]".format(*interval) if interval else "")
