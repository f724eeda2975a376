"""`reef-jax run`."""

import argparse
from pathlib import Path

import reef_jax
from reef_jax.cli.arguments import Commands, add_command, add_config
from reef_jax.cli.report import described
from reef_jax.cli.summaries import lines_about


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "run", run)
    add_config(parser, required=True)
    parser.add_argument("--workdir", metavar="D", required=True, help="the run directory")


def run(options: argparse.Namespace) -> None:
    """Train, or search over the harness, with a config. The same command resumes the run."""
    summary = reef_jax.run(reef_jax.load_config(options.config, options.overrides), options.workdir)
    if "arms" in summary:
        from reef_jax.experiments.report.runs import read_runs

        print(described(read_runs([options.workdir]), Path(options.workdir, "report.html")))
    else:
        print(*lines_about(summary, options.workdir), sep="\n")
