"""The kernels on which a device spends most of its time, from a trace of JAX's profiler."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

SHOWN = 15


def busiest_kernels(work: Callable[[], Any]) -> list[dict[str, Any]]:
    """Runs `work` under the profiler. XLA launches a CUDA graph's kernels one by one meanwhile."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        [trace] = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
    nanoseconds = Counter[str]()
    calls = Counter[str]()
    for event in _kernel_events(profile):
        nanoseconds[event.name] += int(event.duration_ns)
        calls[event.name] += 1
    return [
        {"kernel": name[:100], "calls": calls[name], "seconds": spent / 1e9}
        for name, spent in nanoseconds.most_common(SHOWN)
    ]


def _kernel_events(profile: Any) -> Iterator[Any]:
    """A GPU's are on its streams, a TPU's on a line of their own, and a CPU's on its threads."""
    is_cpu = jax.default_backend() == "cpu"
    for plane in profile.planes:
        for line in plane.lines:
            if is_cpu:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events
