"""`reef-jax audit`."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from reef_jax.cli.arguments import Commands, add_command, printable
from reef_jax.core.errors import UserError
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from reef_jax.checkpoints.audit import Audit

LARGEST_CHANGES = 10


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "audit", audit)
    parser.add_argument("workdir", metavar="D", help="a run directory, or a model's folder or id")
    parser.add_argument(
        "before", metavar="A", nargs="?", help="a release; after a model, another or an adapter"
    )
    parser.add_argument("after", metavar="B", nargs="?", help="a later release")
    parser.add_argument("--scenario", default=DEFAULT_SCENARIO)
    parser.add_argument("--json", action="store_true", help="print JSON")


def audit(options: argparse.Namespace) -> None:
    """Say which parameters and files moved: between two releases (first, head), or two models."""
    result = _of_models(options) if _names_models(options) else _of_releases(options)
    if options.json:
        print(json.dumps(dataclasses.asdict(result)))
        return
    lines = [f"From {result.before} to {result.after}: {result.headline()}"]
    lines += (f"  {path}" for path in result.files)
    moved = sorted((t for t in result.tensors if t.moved), key=lambda t: -t.change_norm)
    for change in moved[:LARGEST_CHANGES]:
        lines.append(
            f"  {change.name}: {change.moved:,} moved, change of norm {change.change_norm:.3g}"
        )
    if len(moved) > LARGEST_CHANGES:
        lines.append(f"  and {len(moved) - LARGEST_CHANGES} smaller changes, which --json lists.")
    print(printable("\n".join([*lines, *result.notes])))


def _names_models(options: argparse.Namespace) -> bool:
    """A mistyped run directory must not be taken for a hub id."""
    folder, second = Path(options.workdir).expanduser(), options.before or ""
    if "://" in options.workdir or (folder / ".lock").exists() or (folder / "releases").is_dir():
        return False
    is_model = any(folder.glob("*.safetensors"))
    if is_model and not second:
        raise UserError(
            f"{folder} is a model. Name two: `audit BASE OTHER`, or `audit BASE ADAPTER`."
        )
    return is_model or "/" in second or (bool(second) and Path(second).expanduser().is_dir())


def _of_models(options: argparse.Namespace) -> "Audit":
    from reef_jax.checkpoints.model_audit import audit_models

    if options.after:
        raise UserError("`audit` takes two models, or a run directory and up to two releases.")
    return audit_models(options.workdir, options.before)


def _of_releases(options: argparse.Namespace) -> "Audit":
    from reef_jax.checkpoints.audit import audit as compare

    run = RunDirectory.existing(options.workdir)
    history = run.releases(options.scenario)
    before, after = history.find(options.before or "first"), history.find(options.after or "head")
    return compare(run.weights, before, after)
