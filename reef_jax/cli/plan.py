"""`reef-jax plan`."""

import argparse
import json
from typing import Any

from reef_jax.bench.plan import isolated
from reef_jax.cli.arguments import Commands, add_command, add_config
from reef_jax.core.config import load_config
from reef_jax.core.errors import RunError


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "plan", plan)
    add_config(parser, required=True)
    parser.add_argument("--topology", metavar="T", required=True, help="a slice, such as v5e-16")
    parser.add_argument(
        "--only", action="append", default=[], metavar="P", help="only this program"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def plan(options: argparse.Namespace) -> None:
    """Compile a config for a TPU slice, without one, and say whether it fits."""
    config = load_config(options.config, options.overrides)
    report = isolated.plan(config, options.topology, options.only)
    print(json.dumps(report) if options.json else _table(report), flush=True)
    if not report["fits"]:
        raise RunError(
            f"It needs at least {_gib(report['bytes_per_device'])} of a chip's "
            f"{_gib(report['capacity_bytes'])}. Try one or more of: "
            + "; ".join(report["suggestions"])
        )


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _table(report: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    lines = [f"{report['topology']}: {report['chips']} chips as {mesh}. On each chip:"]
    lines += [f"  {name:<24}{_gib(size):>10}" for name, size in report["held_bytes"].items()]
    lines.append("In all, while each program runs:")
    for name, entry in report["programs"].items():
        counts = entry["collectives"]["counts"] if entry["compiled"] else {}
        note = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        note = note if entry["compiled"] else "or more; not compiled"
        lines.append(f"  {name:<24}{_gib(entry['bytes']):>10}  {note}")
    lines.append("A roofline estimate, not a measurement. A real run is slower:")
    lines += [f"  {name:<28}{value:.3g}" for name, value in report["roofline_estimate"].items()]
    verdict = "fits in" if report["fits"] else "does not fit in"
    return "\n".join(
        [*lines, f"{_gib(report['bytes_per_device'])} {verdict} {_gib(report['capacity_bytes'])}."]
    )
