"""Fills the report's template. All text is escaped, and the page may load and run nothing."""

import base64
import importlib.resources
from collections.abc import Sequence
from pathlib import Path

import jinja2

from reef_jax.experiments.report import pictures
from reef_jax.experiments.report.runs import Reply, Run, read_runs
from reef_jax.experiments.report.tables import tables
from reef_jax.store.files import write_text

EACH_KIND = 2  # Samples that became right, that became wrong, and that stayed as they were.


def write_report(folders: Sequence[str | Path], out: Path) -> list[Run]:
    runs = read_runs(folders)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["as_url"] = _as_url
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=runs,
        tables=tables(runs),
        picture=pictures.main_picture(runs),
        layer_map=pictures.layer_map,
        samples=_samples,
    )
    write_text(out, page.encode(errors="replace").decode())
    return runs


def _as_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _samples(run: Run) -> list[tuple[Reply, Reply]]:
    """The first of each kind, so that losses are shown as readily as gains."""
    kinds: dict[int, list[tuple[Reply, Reply]]] = {1: [], -1: [], 0: []}
    for before, after in zip(*run.sides, strict=True):
        kinds[(after.passed > before.passed) - (after.passed < before.passed)].append(
            (before, after)
        )
    return [pair for pairs in kinds.values() for pair in pairs[:EACH_KIND]]
