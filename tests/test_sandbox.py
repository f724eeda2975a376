"""The sandbox's guards, against files, variables and a listener that each test sets up."""

import contextlib
import socket
import sys
import uuid

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reef_jax import RunError, UserError, load_config
from reef_jax import sandbox as bubblewrap
from reef_jax.sandbox import Sandbox, scratch_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")


def sandbox(**limits):
    return Sandbox(load_config("base", {f"sandbox.{k}": v for k, v in limits.items()}).sandbox)


@given(st.text(max_size=30), st.integers(0, 255))
@settings(max_examples=8)
@pytest.mark.sandbox
def test_input_output_and_the_exit_code_pass_as_they_are(tmp_path_factory, text, code):
    argv = ["/bin/sh", "-c", 'cat; echo oops >&2; exit "$0"', str(code)]
    outcome = sandbox().run(argv, tmp_path_factory.mktemp("work"), stdin=text)
    assert (outcome.exit_code, outcome.output, outcome.errors, outcome.limit) == (
        code,
        text,
        "oops\n",
        None,
    )


PROBE = """
import importlib.util, os, socket
def can(action):
    try:
        return bool(action() or True)
    except OSError:
        return False
print(
    can(lambda: open({planted!r}).read()),
    "REEF_PLANTED" in os.environ,
    can(lambda: socket.create_connection(("127.0.0.1", {port}), 5)),
    os.path.exists({project!r}),
)
"""


@pytest.mark.parametrize(
    ("isolation", "seen"), [("bubblewrap", [False] * 4), ("none", [True, False, True, True])]
)
@pytest.mark.sandbox
def test_the_host_is_out_of_reach_unless_isolation_is_off(tmp_path, monkeypatch, isolation, seen):
    (planted := tmp_path / "planted").write_text("answers")
    monkeypatch.setenv("REEF_PLANTED", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener, scratch_folder() as workspace:
        code = PROBE.format(planted=str(planted), port=listener.getsockname()[1], project=__file__)
        assert sandbox(isolation=isolation).python(code, workspace).output.split() == list(
            map(str, seen)
        )


@pytest.mark.sandbox
def test_only_the_workspace_lasts_and_there_are_no_capabilities_or_packages(tmp_path):
    script = (
        "echo kept > note; echo lost > /tmp/note; grep CapEff /proc/self/status; "
        "for d in / /usr/lib /dev; do test -w $d && echo writable $d; done; "
        "python -c 'import json, sqlite3; print(1); import pip'"
    )
    outcome = sandbox().run(["/bin/sh", "-c", script], tmp_path)
    assert outcome.output.split() == ["CapEff:", "0" * 16, "1"]
    assert "No module named 'pip'" in outcome.errors
    assert sandbox().run(["cat", "note", "/tmp/note"], tmp_path).output == "kept\n"


SPAWN = "import subprocess, sys, time\nfor _ in range({}): subprocess.Popen({})\ntime.sleep(30)"
HOLD = ["python", "-c", "import time; x = b'x' * (60 << 20); time.sleep(30)"]


@pytest.mark.parametrize(
    ("code", "limits", "limit"),
    [
        ("while True: pass", {"seconds": 0.3}, "time"),
        ("import os, time; os.close(1); os.close(2); time.sleep(30)", {"seconds": 0.3}, "time"),
        ("while True: print('x' * 999)", {"output_bytes": 5000}, "output"),
        (SPAWN.format(14, ["sleep", "30"]), {"processes": 10}, "processes"),
        (SPAWN.format(3, HOLD), {"memory_mb": 150}, "memory"),
    ],
    ids=range(5),
)
@pytest.mark.sandbox
def test_a_runaway_program_is_stopped_at_its_limit(tmp_path, code, limits, limit):
    outcome = sandbox(**limits).python(code, tmp_path)
    assert (outcome.limit, len(outcome.output) <= 5000) == (limit, True)


@pytest.mark.parametrize(
    ("code", "error"),
    [("bytearray(1 << 30)", "MemoryError"), ("open('f', 'wb').write(bytes(3 << 20))", "too large")],
)
@pytest.mark.sandbox
def test_one_huge_allocation_or_file_fails_inside(tmp_path, code, error):
    assert error in sandbox(memory_mb=200, file_mb=1).python(code, tmp_path).errors


@pytest.mark.parametrize("ending", ["", "; import time; time.sleep(30)"])
@pytest.mark.sandbox
def test_no_child_outlives_its_command(tmp_path, ending):
    mark = f"30.{uuid.uuid4().int % 10**9}"
    code = f"import subprocess as s; s.Popen(['sleep', '{mark}'], start_new_session=True); print(1)"
    assert sandbox(seconds=2).python(code + ending, tmp_path).output == "1\n"
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            assert mark not in process.cmdline()


def test_a_missing_or_broken_sandbox_is_an_error_and_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "find_program", lambda: "/bin/false")
    with pytest.raises(RunError, match="did not start"):
        sandbox().python("open('ran', 'w')", tmp_path)
    monkeypatch.undo()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt-get install bubblewrap"):
        sandbox().python("open('ran', 'w')", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.sandbox
def test_a_scratch_folder_goes_whatever_was_left_in_it():
    code = (
        "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')\nos.chmod('/workspace/d', 0)"
    )
    with scratch_folder() as workspace:
        assert sandbox().python(code, workspace).exit_code == 0
    assert not workspace.exists()
