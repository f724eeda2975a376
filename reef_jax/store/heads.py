"""Finds the release that a command was asked for, unless the head is behind the run's training."""

from reef_jax.core import hosts
from reef_jax.core.errors import UserError
from reef_jax.core.releases import DEFAULT_SCENARIO, Release
from reef_jax.core.text_files import children
from reef_jax.store.metrics import read_metrics
from reef_jax.store.run_directory import RunDirectory


@hosts.on_leader
def find_release(run: RunDirectory, name: str, scenario: str = DEFAULT_SCENARIO) -> Release:
    """The release of that name. "head" is refused while it is not what the run has trained."""
    release = run.releases(scenario).find(name)
    if name == "head" and (trained := _unreleased_step(run, release)):
        raise UserError(
            f"{run.path} has trained up to step {trained}, but its head is from step "
            f"{release.step}: the run was killed, or is still going. Resume it, or let it end. To "
            f"use the older weights, name the release {release.id}."
        )
    return release


def _unreleased_step(run: RunDirectory, head: Release) -> int:
    """The last step that training has taken beyond the head, or 0."""
    is_chosen = head.operation in ("rollback", "promote")
    if is_chosen or run.summary_file.exists() or not run.is_training_run():
        return 0
    saved = [int(path.name) for path in children(run.checkpoints) if path.name.isdigit()]
    if head.operation == "creation" and run.checkpoints.exists():
        saved += [line["step"] for line in read_metrics(run.metrics_file)]
    # A server that goes on from this run's releases counts its steps anew.
    released = max(release.step for release in run.releases().all())
    return max((step for step in saved if step > released), default=0)
