"""`reef-jax releases` and `export`: the commands that read a run's release history."""

import argparse
import dataclasses
import json

from reef_jax.cli.arguments import Commands, add_command, printable
from reef_jax.core.config_values import HARNESS_RECIPES
from reef_jax.core.errors import UserError
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.store.releases import ReleaseHistory
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.trees import diff, export_tree, open_tree


def add_commands(commands: Commands) -> None:
    listing = add_command(commands, "releases", releases)
    exporting = add_command(commands, "export", export)
    for parser in (listing, exporting):
        parser.add_argument("workdir", metavar="D", help="a run directory")
        parser.add_argument("--scenario", default=DEFAULT_SCENARIO)
    listing.add_argument("--json", action="store_true", help="print JSON")
    moves = listing.add_mutually_exclusive_group()
    moves.add_argument("--rollback", metavar="R", help="go back to this release's content")
    moves.add_argument("--promote", metavar="R", help="make this release's content the head")
    moves.add_argument(
        "--diff", metavar="R", nargs="+", help="how R changed its parent's files, or R to another"
    )
    exporting.add_argument("out", metavar="OUT", help="a new or empty folder")
    exporting.add_argument("--release", metavar="R", default="head")
    exporting.add_argument("--adapter", action="store_true", help="a PEFT adapter, not merged")
    exporting.add_argument("--harness", action="store_true", help="its files, not its weights")
    exporting.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")


def releases(options: argparse.Namespace) -> None:
    """List a run's releases, oldest first, or make one of them the head."""
    run = RunDirectory.existing(options.workdir)
    history = run.releases(options.scenario)
    head = history.find("head")
    if options.diff:
        print(printable(_diff(run, history, options.diff)), end="")
        return
    if target := options.rollback or options.promote:
        with run.lock():
            head = history.restore(target, "rollback" if options.rollback else "promote")
    if options.json:
        print(json.dumps([dataclasses.asdict(r) | {"current": r == head} for r in history.all()]))
        return
    for release in history.all():
        accuracy, source = release.evidence.get("eval/accuracy"), release.evidence.get("from")
        print(
            f"{release.id:<14}{release.operation:<10}step {release.step}"
            + (f"  accuracy {accuracy:.3f}" if accuracy is not None else "")
            + (f"  {printable(why)}" if (why := release.evidence.get("reason")) else "")
            + (f"  from {source}" if source else "")
            + (f"  {len(release.receipts)} receipts" if release.receipts else "")
            + ("  (pending)" if release.pending else "")
            + ("  (head)" if release == head else "")
        )


def _diff(run: RunDirectory, history: ReleaseHistory, names: list[str]) -> str:
    if len(names) > 2:
        raise UserError("--diff takes one release, or two.")
    new = history.find(names[-1])
    old = names[0] if len(names) == 2 else new.parent
    trees = (history.find(old).files if old else {}, new.files)
    return diff(*(open_tree(run.files, hashes) for hashes in trees))


def export(options: argparse.Namespace) -> None:
    """Write a release as a Hugging Face folder, a PEFT adapter, or a harness folder."""
    run = RunDirectory.existing(options.workdir)
    release = run.releases(options.scenario).find(options.release)
    # A search's product is its files. Its weights are those that it was given.
    if options.harness or run.config().recipe in HARNESS_RECIPES:
        export_tree(options.out, open_tree(run.files, release.files))
    else:
        from reef_jax.checkpoints.export import export_release

        out, adapter, dtype = options.out, options.adapter, options.dtype
        export_release(run.weights, release, out, adapter=adapter, dtype=dtype)
        if release.files:
            print("These weights go with harness files, which `export --harness` writes.")
    print(f"Wrote release {release.id} to {options.out}")
