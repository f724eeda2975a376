"""Runs the compiler for a named target, in a child process. libtpu is never loaded here."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from reef_jax.bench.plan.targets import Gpu, find_target
from reef_jax.core.config_checks import check_config
from reef_jax.core.errors import RunError, UserError

NO_NETWORK = (("unshare", "--net"), ("unshare", "--map-root-user", "--net"))
VARIABLES = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
TPU_VARIABLES = {
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu would ask the cloud's metadata server.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",  # It must be set, but the topology overrides it.
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
CUDA_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")


def plan(config: ConfigDict, topology: str, only: Sequence[str] = ()) -> dict[str, Any]:
    check_config(config)
    if config.endpoint.url:
        raise UserError("With endpoint.url there is no local model to plan for.")
    target = find_target(topology)
    request = {"config": config.to_dict(), "topology": target.name, "only": list(only)}
    command = [sys.executable, "-m", "reef_jax.bench.plan.report"]
    if isinstance(target.chip, Gpu):
        variables = _gpu_variables()
    else:
        paths = [os.environ.get("PYTHONPATH"), _libtpu_folder()]
        variables = TPU_VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        command = [*_without_network(), *command]
    done = subprocess.run(
        command,
        input=json.dumps(request),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | VARIABLES | variables,
    )
    if done.returncode:
        raise RunError(f"The compiler failed, with exit code {done.returncode}.")
    report = json.loads(done.stdout)
    if "error" in report:
        raise UserError(report["error"])
    return report


def _gpu_variables() -> dict[str, str]:
    if not any(map(importlib.util.find_spec, CUDA_PLUGINS)):
        raise UserError(
            "`plan` needs XLA's GPU compiler, about 4 GB, but no card and no driver. In the "
            'repository: pip install ".[cuda]"'
        )
    return {
        # The flag admits the calls that may stand in for cuDNN's.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_mock_custom_calls=true",
        # JAX would otherwise print a traceback on finding no driver.
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    }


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
