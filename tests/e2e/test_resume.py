"""A run that is stopped, in any way and at any point, ends as an unbroken one does."""

import shutil
import subprocess
import sys
import time

import jax
import pytest

import reef_jax
from reef_jax import RunError, UserError
from reef_jax.learning import learner
from reef_jax.store.metrics import read_metrics
from reef_jax.store.run_directory import RunDirectory
from support import tiny

# 5 tasks, 2 a step: the third step crosses the end of an epoch.
SETTINGS = {"steps": 6, "data.train_size": 5, "data.eval_size": 2, "checkpoint.every": 2}
SETTINGS |= {"release.every": 3, "model.lora_rank": 4, "optimizer.warmup_steps": 4}


def outcome(workdir):
    run = RunDirectory.existing(workdir)
    releases = [(release.id, release.step) for release in run.releases().all()]
    return tiny.metrics_of(workdir), releases, run.summary_file.read_text()


@pytest.fixture(scope="module")
def unbroken(folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    reef_jax.run(tiny.config_for(folder, SETTINGS), workdir)
    return outcome(workdir)


@pytest.mark.pods
def test_killing_the_process_at_each_kind_of_moment_changes_nothing(folder, tmp_path, unbroken):
    config = tiny.config_for(folder, SETTINGS)
    moments = [
        ("reef_jax.store.releases:ReleaseHistory", "publish", 1),  # Tensors stored, no manifest.
        ("orbax.checkpoint:StandardCheckpointHandler", "finalize", 1),  # Inside the first save.
        ("reef_jax.checkpoints.training:Checkpoints", "save", 2),  # Logged and released, unsaved.
        ("reef_jax.loop.training:TasksForWeights", "finish", 1),  # All done but the summary.
    ]
    for moment in moments:
        tiny.run_killed(config, tmp_path, *moment)
    reef_jax.run(config, tmp_path)
    assert outcome(tmp_path) == unbroken


@pytest.mark.slow
def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(folder, tmp_path, cli):
    config = tiny.config_for(folder, SETTINGS | {"steps": 100_000})
    arguments = ["run", *tiny.flags(config), f"--workdir={tmp_path}"]
    with subprocess.Popen([sys.executable, "-m", "reef_jax", *arguments]) as first:
        try:
            while not (tmp_path / "metrics.jsonl").exists() and first.poll() is None:
                time.sleep(0.1)
            second = cli(*arguments)
        finally:
            first.kill()
    assert (second.code, "Another process is using" in second.err) == (2, True)
    with RunDirectory(tmp_path).lock():
        assert RunDirectory.existing(tmp_path).config().steps == 100_000


def test_extending_a_run_continues_it_exactly_and_repeating_it_adds_nothing(
    folder, tmp_path, unbroken
):
    for steps in (3, 6, 6):
        reef_jax.run(tiny.config_for(folder, SETTINGS | {"steps": steps}), tmp_path)
    metrics, releases, summary = outcome(tmp_path)
    # The shorter run ended with an evaluation that the unbroken one did not make.
    metrics[2] = {name: value for name, value in metrics[2].items() if "eval/" not in name}
    assert (metrics, releases, summary) == unbroken
    assert metrics[3]["kl"] > 0


@pytest.mark.slow
def test_full_training_resumes_on_another_device_count_with_the_base_as_reference(
    folder, tmp_path, use_devices
):
    settings = {"mesh.data": 1, "mesh.fsdp": -1, "optimizer.learning_rate": 1e-3}
    use_devices(1)
    reef_jax.run(tiny.config_for(folder, settings | {"steps": 3}), tmp_path / "whole")
    reef_jax.run(tiny.config_for(folder, settings | {"steps": 2}), tmp_path / "moved")
    use_devices(4)
    reef_jax.run(tiny.config_for(folder, settings | {"steps": 3}), tmp_path / "moved")
    whole, moved = (tiny.metrics_of(tmp_path / name)[2] for name in ("whole", "moved"))
    assert moved == pytest.approx(whole, abs=1e-5)
    assert moved["kl"] > 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate was 0.01, is now 0.5"),
        ({"steps": 0}, "steps was 1, is now 0.*`steps` may rise"),
        ({"steps": 9, "seed": 1}, "different run: seed was 0, is now 1. "),
    ],
)
def test_a_changed_config_is_refused_by_name_and_nothing_is_lost(folder, tmp_path, change, named):
    run = RunDirectory(tmp_path)
    run.record(tiny.config_for(folder, {"steps": 1}), {})
    before = run.config_file.read_bytes()
    with pytest.raises(UserError, match=named):
        reef_jax.run(tiny.config_for(folder, {"steps": 1} | change), tmp_path)
    assert run.config_file.read_bytes() == before


def test_other_data_or_weights_under_the_same_name_are_refused(tmp_path):
    folder, tasks = tiny.write_model(tmp_path / "model"), tmp_path / "tasks.csv"
    config = tiny.config_for(folder, {"steps": 0, "data.train": str(tasks)})
    tasks.write_text("question,answer\na,1\n")
    reef_jax.run(config, tmp_path / "run")

    tasks.write_text("question,answer\na,2\n")
    with pytest.raises(UserError, match=r"the content of data\.train was"):
        reef_jax.run(config, tmp_path / "run")
    tiny.write_tensors(folder, tiny.random_tensors(tiny.CONFIG, seed=1).items())
    with pytest.raises(UserError, match=r"the content of model\.name was"):
        reef_jax.run(config, tmp_path / "run")


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(folder, tmp_path):
    config = tiny.config_for(folder, SETTINGS | {"steps": 1})
    reef_jax.run(config, tmp_path)
    before = outcome(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="checkpoints are gone"):
        reef_jax.run(config, tmp_path)
    assert outcome(tmp_path) == before


def test_repeated_non_finite_gradients_stop_the_run(folder, tmp_path, monkeypatch):
    real, own_compile = learner.policy_loss, {"loss.clip_low": 0.123}
    monkeypatch.setattr(learner, "policy_loss", lambda logp, **rest: real(logp / 0, **rest))
    with pytest.raises(RunError, match="not finite in 3 steps in a row"):
        reef_jax.run(
            tiny.config_for(folder, {"steps": 9, "optimizer.max_skipped": 3} | own_compile),
            tmp_path,
        )
    lines = tiny.metrics_of(tmp_path)
    assert [(line["updates/non_finite"], line["version"]) for line in lines] == [(1, 0)] * 3


@pytest.mark.slow
def test_a_run_goes_on_with_other_memory_settings_a_damaged_log_and_the_callers_mesh(
    folder, tmp_path, cli
):
    settings = {"model.lora_rank": 4, "steps": 3, "optimizer.eps": 1e-4}
    reef_jax.run(tiny.config_for(folder, settings), tmp_path / "whole")
    reef_jax.run(tiny.config_for(folder, settings | {"steps": 2}), run := tmp_path / "run")
    log = run / "metrics.jsonl"
    log.write_bytes(b'{"step": 1, \xff\n\n[]\n' + log.read_bytes().partition(b"\n")[2])
    settings |= {"sampling.slots": 2, "train.logit_chunk": 64, "checkpoint.every": 1}
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        reef_jax.run(tiny.config_for(folder, settings | {"eval.every": 1}), run)
        assert jax.sharding.get_mesh().axis_names == ("x",)
    resumed, whole = read_metrics(log), tiny.metrics_of(tmp_path / "whole")
    assert [line["step"] for line in resumed] == [2, 3]
    assert {name: resumed[1][name] for name in whole[2]} == pytest.approx(whole[2], abs=1e-5)
    assert "metrics.jsonl, line 1 is damaged" in cli("report", run).err
