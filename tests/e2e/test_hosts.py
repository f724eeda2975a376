"""Two real processes with two CPU devices each, joined over loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import reef_jax
from support import ROOT, served, tiny
from support.problems import LETTERS

pytestmark = pytest.mark.pods

EXAMPLES = ROOT / "docs" / "examples"
MESH = {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2}
NOTICE_SECONDS = 30
REWARD = """
import os, pathlib
from reef_jax.tasks.rewards import random_reward
def reward(task, text):
    here, process = pathlib.Path(__file__).parent, os.environ.get("REEF_PROCESS")
    with open(here / f"scored by {process}", "a") as log:
        log.write(".")
    if process == "1" and (here / "broken").exists():
        raise KeyError("only here")
    return random_reward(task, text)
"""


@contextlib.contextmanager
def two_processes(arguments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        processes = []
        for number in "01":
            own = {"REEF_CLUSTER": address, "REEF_PROCESSES": "2", "REEF_PROCESS": number}
            own |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
            log = tmp_path / f"log {number}"
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | own,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            process.log = log
            processes.append(process)
        yield processes


def command(name, config, workdir):
    return ["-m", "reef_jax", name, *tiny.flags(config), f"--workdir={workdir}"]


def assert_exits(processes, code, seconds=300):
    assert [p.wait(seconds) for p in processes] == [code] * len(processes), [
        p.log.read_text()[-3000:] for p in processes
    ]


def test_two_processes_train_as_one_through_a_death_a_sigterm_and_a_fault(folder, tmp_path):
    (tmp_path / "spy.py").write_text(REWARD)
    settings = {"reward": f"{tmp_path}/spy.py:reward", "checkpoint.every": 3, "optimizer.eps": 1e-3}
    settings |= {"optimizer.learning_rate": 1e-3, "steps": 24}
    workdir = tmp_path / "two"
    run = command("run", tiny.config_for(folder, settings | MESH), workdir)

    def steps():
        return (
            (workdir / "metrics.jsonl").read_text().count("\n")
            if (workdir / "metrics.jsonl").exists()
            else 0
        )

    def until_step(count, processes):
        served.until(lambda: steps() >= count or any(p.poll() is not None for p in processes), 300)

    with two_processes(run, tmp_path) as (leader, follower):
        until_step(7, [leader, follower])
        follower.kill()
        started = time.monotonic()
        assert_exits([leader], 1, NOTICE_SECONDS)
        print(f"Process 0 exited {time.monotonic() - started:.1f} s after process 1 was killed.")
        assert "lost contact with another process" in leader.log.read_text()
    assert (tmp_path / "scored by 1").stat().st_size >= 7 * 4

    with two_processes(run, tmp_path) as both:
        until_step(steps() + 2, both)
        both[1].send_signal(signal.SIGTERM)
        started = time.monotonic()
        assert_exits(both, 143, NOTICE_SECONDS)
        print(f"Both had saved and exited {time.monotonic() - started:.1f} s after SIGTERM.")
        assert "Resuming after step" in both[0].log.read_text()
    assert (workdir / "checkpoints" / str(steps())).is_dir() and steps() < 24

    (tmp_path / "broken").touch()
    with two_processes(run, tmp_path) as both:
        assert_exits(both, 2)
        assert all("KeyError: 'only here'" in process.log.read_text() for process in both)

    for each in (workdir, tmp_path / "one"):  # The first goes on with one device.
        reef_jax.run(tiny.config_for(folder, settings), each)
    for two, one in zip(tiny.metrics_of(workdir), tiny.metrics_of(tmp_path / "one"), strict=True):
        assert two == pytest.approx(one, abs=1e-4)


def test_two_processes_serve_and_learn_and_a_follower_notices_the_leaders_death(folder, tmp_path):
    with served.provider(served.keyword_judge) as judge:
        config = served.learning_config(folder, judge, MESH | {"model.scan_layers": True})
        with two_processes(command("serve", config, tmp_path / "run"), tmp_path) as (
            leader,
            follower,
        ):
            line = next((line for line in leader.stdout if line.startswith("Serving at")), None)
            assert line, leader.log.read_text() + follower.log.read_text()
            with served.Client(line.split()[-1].removesuffix("/v1")) as client:
                turns = [
                    client.converse(opening, word)
                    for opening, word in (["a", "good"], ["b", "bad"])
                ]
                served.until(
                    lambda: client.fate(turns[0].receipt)["fate"] in ("trained", "update_failed"),
                    300,
                )
                assert client.chat(served.user("c")).release != turns[0].release, client.status()
                client.post(
                    "/reef/scenarios/default/rollback", json={"release_id": turns[0].release}
                ).raise_for_status()
            leader.kill()
            assert follower.wait(NOTICE_SECONDS) != 0
            print(follower.log.read_text()[-400:])


def test_the_recipes_with_parts_of_their_own_run_on_two_processes(folder, tmp_path):
    common = MESH | {"steps": 2, "model.scan_layers": True, "sao.critic_warmup": 0, "prm.steps": 2}
    common |= {"prm.eval_size": 2, "executor.max_new_tokens": 6, "distil.episodes": 4}
    (tmp_path / "letters.py").write_text(LETTERS)  # Its scores differ, so there are updates.
    common["discover.problem"] = tmp_path / "letters.py"
    pairs = [{"prompt": f"Say {n}.", "chosen": "yes", "rejected": f"no {n}"} for n in range(8)]
    pairs_file = tiny.write_lines(tmp_path / "pairs.jsonl", pairs)
    own = {
        "reward_model": {"data.train": pairs_file, "reward": "", "data.eval_size": 2},
        "code_agent_grpo": {"reward": "code", "loss.kl_coef": 0},  # All fail, and it still steps.
        "distil": {
            "eval.pass_reward": 0.0,
            "sampling.temperature": 1.0,
            "sampling.stop": tuple("aeiou0123456789"),
            "distil.episodes": 16,
        },
    }
    names = ("sao", "process_rewards", "ttt_discover", "guidance_ttt", "code_agent_grpo", "distil")
    names += ("ppo", "reward_model")
    configs = {
        name: tiny.recipe_config(name, folder, common | own.get(name, {})).to_dict()
        for name in names
    }
    jobs = [(config, str(tmp_path / name)) for name, config in configs.items()]
    script = f"import reef_jax\nfor job in {jobs!r}: reef_jax.run(*job)"
    with two_processes(["-c", script], tmp_path) as both:
        assert_exits(both, 0, 900)
    assert [
        json.loads((tmp_path / name / "summary.json").read_text())["updates"] for name in names
    ] == [2] * len(names)


def test_both_loops_and_an_environment_run_on_two_processes(folder, tmp_path):
    with served.provider(lambda body: served.completion("Be brief.")) as proposer:
        common = MESH | {"model.scan_layers": True, "data.eval_size": 2, "search.select_size": 2}
        common |= {"proposer.url": proposer.url, "proposer.format": "json", "gate.policy": "always"}
        common |= {"env": "guess_number", "rollout.max_turns": 2, "eval.pass_reward": 2}
        common |= {"two_loops.budget": 24, "two_loops.rounds": 1, "two_loops.other": "", "steps": 9}
        common["two_loops.prompt"] = "Guess."
        common["two_loops.harness_recipe"] = f"{EXAMPLES}/harness_recipe.py:RewriteRules"
        search = {"recipe": common["two_loops.harness_recipe"], "model.lora_rank": 0, "steps": 1}
        jobs = [
            (tiny.recipe_config(name, folder, common | own).to_dict(), str(tmp_path / name))
            for name, own in (("two_loops", {}), ("search", search))
        ]
        script = f"import reef_jax\nfor job in {jobs!r}: reef_jax.run(*job)"
        with two_processes(["-c", script], tmp_path) as both:
            assert_exits(both, 0, 600)
    summaries = [json.loads(Path(workdir, "summary.json").read_text()) for _, workdir in jobs]
    assert (summaries[0]["arms"]["both"]["verdict"], summaries[1]["verdict"]) == ("both", "harness")
    assert summaries[0]["arms"]["prompt"]["verdict"] == "harness"


def test_each_host_writes_a_share_of_a_release_and_reads_the_others_compiles(
    folder, tmp_path, monkeypatch, cli
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAX_DEBUG_LOG_MODULES", "jax._src.compiler")
    for steps in (1, 2):
        config = tiny.config_for(folder, MESH | {"steps": steps})
        with two_processes(command("run", config, tmp_path / "run"), tmp_path) as both:
            assert_exits(both, 0)
    for process in both:
        assert "compilation cache hit for 'jit_accumulate'" in process.log.read_text()
    [stored, _] = tmp_path.glob("run/weights/*")
    shares = [len(load_file(path)) for path in sorted(stored.glob("model-host*"))]
    assert shares == [10, 10]
    assert json.loads(cli("audit", tmp_path / "run", "--json").out)["verdict"] == "weights"


SPREAD = """
import os, pathlib
class Counted:
    def reset(self, task):
        self.left = 1 + len(task.question) % 3
        here, process = pathlib.Path(__file__).parent, os.environ.get("REEF_PROCESS")
        with open(here / f"run by {process}", "a") as log:
            log.write(".")
        return task.question[:20]
    def step(self, reply):
        self.left -= 1
        return "On.", len(reply) % 5 / 5, not self.left, {"left": self.left}
"""


def test_stale_episodes_are_spread_over_the_hosts_and_drawn_as_on_one(folder, tmp_path):
    (tmp_path / "spread.py").write_text(SPREAD)
    settings = {"env": f"{tmp_path}/spread.py:Counted", "reward": "", "server.context": 256}
    settings |= {"steps": 4, "rollout.max_staleness": 2, "model.scan_layers": True}
    run = command("run", tiny.config_for(folder, settings | MESH), tmp_path / "two")
    with two_processes(run, tmp_path) as both:
        assert_exits(both, 0)
    assert [(tmp_path / f"run by {number}").stat().st_size for number in "01"] == [16, 16]
    reef_jax.run(tiny.config_for(folder, settings | {"steps": 1}), tmp_path / "one")
    two, [one] = (tiny.metrics_of(tmp_path / name) for name in ("two", "one"))
    assert two[0] == pytest.approx(one, abs=1e-4)
    assert 0 < max(line["staleness/max"] for line in two) <= 2
