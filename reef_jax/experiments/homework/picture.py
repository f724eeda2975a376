"""The curves of one or several runs as a picture.

python -m reef_jax.experiments.homework.picture OUT.png RUN...
"""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from reef_jax.experiments.homework import results
from reef_jax.experiments.homework.grading import WINDOW, adaptation_session
from reef_jax.store.run_directory import RunDirectory

PANELS = {
    "list_rate": "Has a list",
    "bold_rate": "Has bold text",
    "style_pass_rate": "Passes on style (rules A and B)",
    "pass_rate": "Passes, answer included",
}


def draw_picture(runs: Sequence[RunDirectory]) -> bytes:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(2, 2, sharex=True, sharey=True).flat, strict=True))
    for run in runs:
        config, sessions = run.config(), results.stored_sessions(run)
        is_frozen = config.recipe == "none"
        style: dict = {"color": "0.45", "linestyle": "--"} if is_frozen else {}
        label = f"{'frozen' if is_frozen else 'learning'}, seed {config.seed}"
        curves = results.curves(sessions)
        for name, panel in panels.items():
            [line] = panel.plot(curves[name], label=label, **style)
        if (adapted := adaptation_session([session["pass"] for session in sessions])) is not None:
            panels["pass_rate"].axvline(adapted, color=line.get_color(), linestyle=":")
    for name, panel in panels.items():
        panel.set(title=PANELS[name], ylim=(-0.03, 1.03))
        panel.grid(alpha=0.25)
    panels["bold_rate"].legend(frameon=False)
    figure.supxlabel("Session")
    figure.supylabel(f"Share of the last {WINDOW} first replies")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(draw_picture(list(map(RunDirectory.existing, sys.argv[2:]))))
