"""A profiler trace of the next step, when the user asks for one by creating a file."""

import contextlib
import logging
from collections.abc import Iterator

import jax

from reef_jax.store.run_directory import RunDirectory

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def traced_on_demand(run: RunDirectory) -> Iterator[None]:
    if not run.profile_request.exists():
        yield
        return
    run.profile_request.unlink(missing_ok=True)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Its events would crowd out those of the devices.
    with jax.profiler.trace(run.tensorboard, profiler_options=options):
        yield
    logger.info("A trace of this step is in %s.", run.tensorboard / "plugins" / "profile")
