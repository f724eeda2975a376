"""Runs the TPU compiler for a named slice, in a child process. libtpu is never loaded here."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from reef_jax.core.config_checks import check_config
from reef_jax.core.errors import RunError, UserError

FLAT = ("2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


class Chip(NamedTuple):
    memory_gib: float  # What a program may use.
    flops: float  # In bfloat16.
    bandwidth: float
    counted: int  # The number in a slice's name, for each chip: some count their cores.
    shapes: tuple[str, ...]  # From 4 chips, doubling.


CHIPS = {
    "v4": Chip(30.75, 275e12, 1200e9, 2, SOLID),
    "v5e": Chip(15.75, 197e12, 819e9, 1, FLAT),
    "v5p": Chip(95.0, 459e12, 2765e9, 2, SOLID),
    "v6e": Chip(31.25, 918e12, 1640e9, 1, FLAT),
}


class Slice(NamedTuple):
    name: str
    topology: str
    chips: int
    chip: Chip

    @property
    def capacity(self) -> int:
        return int(self.chip.memory_gib * 2**30)


SLICES = {
    (name := f"{kind}-{(4 << n) * chip.counted}"): Slice(name, f"{kind}:{shape}", 4 << n, chip)
    for kind, chip in CHIPS.items()
    for n, shape in enumerate(chip.shapes)
}


def find_slice(name: str) -> Slice:
    if found := SLICES.get(re.sub("^v5litepod", "v5e", name.lower())):
        return found
    raise UserError(f"--topology={name} is not one of {', '.join(SLICES)}.")


NO_NETWORK = (("unshare", "--net"), ("unshare", "--map-root-user", "--net"))
VARIABLES = {
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu would ask the cloud's metadata server.
    "JAX_PLATFORMS": "cpu",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",  # It must be set, but the topology overrides it.
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "HF_HUB_OFFLINE": "1",
}


def plan(config: ConfigDict, topology: str, only: Sequence[str] = ()) -> dict[str, Any]:
    check_config(config)
    if config.endpoint.url:
        raise UserError("With endpoint.url there is no local model to plan for.")
    request = {
        "config": config.to_dict(),
        "topology": find_slice(topology).name,
        "only": list(only),
    }
    paths = [os.environ.get("PYTHONPATH"), _libtpu_folder()]
    environment = os.environ | VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [*_without_network(), sys.executable, "-m", "reef_jax.bench.plan.report"]
    done = subprocess.run(
        command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, env=environment
    )
    if done.returncode:
        raise RunError(f"The TPU compiler failed, with exit code {done.returncode}.")
    report = json.loads(done.stdout)
    if "error" in report:
        raise UserError(report["error"])
    return report


def _libtpu_folder() -> str | None:
    if importlib.util.find_spec("libtpu"):
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("REEF_LIBTPU") or cache / "reef_jax" / "libtpu")
    if (folder / "libtpu").is_dir():
        return str(folder)
    raise UserError(
        "`plan` needs the TPU compiler, about 700 MB. Install it apart from other packages: "
        f"pip install --no-deps --target {folder} '{libtpu_requirement()}'"
    )


def libtpu_requirement() -> str:
    """The version that the installed JAX was built with."""
    wanted = (line.partition(";")[0].strip() for line in importlib.metadata.requires("jax") or ())
    return next(line for line in wanted if line.startswith("libtpu"))


def _without_network() -> Sequence[str]:
    for prefix in NO_NETWORK if shutil.which("unshare") else ():
        if not subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return prefix
    raise UserError(
        "`plan` runs the TPU compiler under `unshare --net`, which this system does not allow."
    )
