"""`reef-jax sweep`: a grid of settings and seeds, one run after another."""

import argparse
import itertools
import re
import shlex
import urllib.parse
from collections.abc import Iterator, Sequence

import reef_jax
from reef_jax.cli.arguments import Commands, add_command, add_config
from reef_jax.cli.running import lines_about
from reef_jax.core.config import load_config
from reef_jax.core.config_checks import check_config
from reef_jax.core.errors import UserError

MOST_RUNS = 1000
OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep)
    add_config(parser, required=True)
    parser.add_argument("--out", metavar="FOLDER", required=True, help="it holds the runs")
    parser.add_argument(
        "--grid", metavar="KEY=A,B", action="append", default=[], help="repeat it for more keys"
    )
    parser.add_argument("--seeds", metavar="0,1,2", help="default: the config's own")
    parser.add_argument("--dry-run", action="store_true", help="print each run's command")


def sweep(options: argparse.Namespace) -> None:
    """Run every combination of some settings and seeds. The same command resumes."""
    axes = [*options.grid, *[f"seed={options.seeds}"] * bool(options.seeds)]
    plans = {}
    for setting in grid(axes):  # All are checked before the first one starts.
        check_config(config := load_config(options.config, options.overrides | setting))
        workdir = f"{options.out.rstrip('/')}/{run_name(setting, config.seed)}"
        plans[workdir] = config, options.overrides | setting
    for number, (workdir, (config, overrides)) in enumerate(plans.items(), start=1):
        if options.dry_run:
            flags = (f"--config.{key}={value}" for key, value in overrides.items())
            command = ["reef-jax", "run", f"--config={options.config}", f"--workdir={workdir}"]
            print(shlex.join([*command, *flags]))
        else:
            print(f"Run {number} of {len(plans)}: {workdir}", flush=True)
            print("\n".join(lines_about(reef_jax.run(config, workdir), workdir)))
    if not options.dry_run:
        print(f"All of them: reef-jax report {shlex.quote(options.out)}/*-seed*/")


def grid(axes: Sequence[str]) -> Iterator[dict[str, str]]:
    values, count = dict[str, list[str]](), 1
    for axis in axes:
        key, equals, listed = (part.strip() for part in axis.partition("="))
        if not equals or (key := key.removeprefix("config.")) in values:
            raise UserError(f"--grid {axis} must read like KEY=A,B, with each key given once.")
        values[key] = list(dict.fromkeys(map(str.strip, OUTSIDE_BRACKETS.split(listed))))
        count *= len(values[key])
    if count > MOST_RUNS:
        raise UserError(f"The grid has {count:,} runs, and a sweep may have {MOST_RUNS:,}.")
    return (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))


def run_name(setting: dict[str, str], seed: int) -> str:
    """Values are quoted, so that they stay one folder's name and never collide."""
    parts = (f"{k}={urllib.parse.quote(v, safe='')}" for k, v in setting.items() if k != "seed")
    return f"{','.join(parts) or 'run'}-seed{seed}"
