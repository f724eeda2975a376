"""The bubblewrap command line: no network, no capabilities, and next to nothing of the host."""

import functools
import shutil
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from reef_jax.core.errors import UserError

WORKSPACE, PACKAGES = "/workspace", "/packages"
# The system's programs and libraries, for the shell. /usr/local and /usr/src may hold projects.
SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/alternatives")
SCRATCH_BYTES = 64 << 20
WAY_OUT = "To run a model's code with no isolation at all, set sandbox.isolation=none."


def interpreter() -> Path:
    """The real one, outside any virtual environment."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def find_program() -> str:
    if program := shutil.which("bwrap"):
        return program
    raise UserError(f"bubblewrap is not installed: `sudo apt-get install bubblewrap`. {WAY_OUT}")


@functools.cache
def _can_forbid_namespaces(program: str) -> bool:
    return b"--disable-userns" in subprocess.run([program, "--help"], capture_output=True).stdout


def command(
    workspace: Path, read_only: Sequence[str] = (), allowed_packages: Path | None = None
) -> list[str]:
    """All that comes before the program to run."""
    program, python = find_program(), interpreter()
    arguments = [program, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    arguments += ["--disable-userns"] * _can_forbid_namespaces(program)
    arguments += ["--cap-drop", "ALL", "--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
    arguments += ["--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        arguments += ["--size", str(SCRATCH_BYTES), "--tmpfs", scratch]
    for path in (*SYSTEM, str(python.parents[1] / "lib"), str(python)):
        arguments += ["--ro-bind-try", path, path]
    # The standard library only: an installed package may be the one that holds the answers.
    for packages in site.getsitepackages([str(python.parents[1])]):
        if Path(packages).is_dir():
            arguments += ["--tmpfs", packages, "--remount-ro", packages]
    arguments += ["--symlink", str(python), "/interpreter/python"]
    arguments += ["--symlink", str(python), "/interpreter/python3"]
    if allowed_packages:
        arguments += ["--ro-bind", str(allowed_packages), PACKAGES]
    arguments += ["--bind", str(workspace), WORKSPACE, "--chdir", WORKSPACE]
    for folder in read_only:
        arguments += ["--ro-bind", str(workspace / folder), f"{WORKSPACE}/{folder}"]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--"]
