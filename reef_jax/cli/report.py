"""`reef-jax report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from reef_jax.cli.arguments import Commands, add_command, printable
from reef_jax.core.errors import UserError

if TYPE_CHECKING:
    from reef_jax.experiments.report.runs import Run


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "report", report)
    parser.add_argument("workdirs", metavar="D", nargs="+", help="run directories")
    parser.add_argument(
        "--out", metavar="F", help="default: report.html, in D if there is one D and else here"
    )
    parser.add_argument("--picture", metavar="F", help="also save the main picture, as PNG")


def report(options: argparse.Namespace) -> None:
    """Write one self-contained page about any runs, and print its tables."""
    from reef_jax.experiments.report import page, pictures

    [first, *others] = options.workdirs
    out = Path(options.out or Path("" if others or "://" in first else first, "report.html"))
    for path, suffix in ((out, ".html"), (options.picture, ".png")):
        if path and Path(path).suffix.lower() != suffix:
            raise UserError(f"{path} must be the name of a {suffix} file.")
    runs = page.write_report(options.workdirs, out.expanduser())
    if options.picture:
        if not (picture := pictures.main_picture(runs)):
            raise UserError("These runs have no score to draw yet.")
        Path(options.picture).expanduser().write_bytes(picture)
    print(described(runs, out))


def described(runs: "Sequence[Run]", out: Path) -> str:
    from reef_jax.experiments.report.tables import tables

    return printable(
        "\n\n".join([*(table.markdown() for table in tables(runs)), f"The report: {out}"])
    )
