import json
import shutil
import statistics

import pytest

import reef_jax
from reef_jax.experiments.report.plots import mean_curve
from reef_jax.experiments.report.runs import Point, read_runs
from support import tiny

HOSTILE = '</td><img src=x onerror="alert(1)"> $\\frac{$ {{ 7 * 7 }}'


@pytest.fixture(scope="module")
def seeds(folder, tmp_path_factory, one_device):
    root = tmp_path_factory.mktemp("runs")
    rows = [{"question": f"{HOSTILE} {n}", "answer": n} for n in range(8)]
    changes = {"data.train": tiny.write_lines(root / "tasks.jsonl", rows), "data.train_size": 0}
    changes |= {"data.eval_size": 4, "eval.pass_reward": 0.5, "steps": 2}
    runs = {root / f"$a_{{$<b>-seed{seed}": seed for seed in (0, 1)}
    return {
        path: reef_jax.run(tiny.recipe_config("quickstart", folder, changes | {"seed": seed}), path)
        for path, seed in runs.items()
    }


def test_seeds_share_a_row_and_names_and_tasks_stay_text(seeds, cli, tmp_path):
    done = cli("report", *seeds, f"--out={tmp_path}/a.html", f"--picture={tmp_path}/a.png")
    after = " / ".join(f"{summary['eval_after']:.3f}" for summary in seeds.values())
    gain = 50 * sum(summary["eval_gain"] for summary in seeds.values())
    scores = [summary["eval_after"] for summary in seeds.values()]
    spread = f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"
    assert f"| {after} | {spread} | {gain:+.1f} [" in done.out, done.err
    page = (tmp_path / "a.html").read_text()
    assert "<img src=x" not in page
    assert "$<b>" not in page
    assert "{{ 7 * 7 }}" in page
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_curve_counts_rollouts_and_the_map_adds_up_to_the_audit(seeds):
    [run] = read_runs([next(iter(seeds))])
    assert [point.rollouts for point in run.training] == [8, 16]
    assert [point.rollouts for point in run.sets[0].curve] == [0, 16]
    cells = run.change_by_layer()
    assert len(cells) == 7 * 2
    total = sum(tensor.change_norm**2 for tensor in run.audit.tensors)
    assert sum(norm**2 for norm in cells.values()) == pytest.approx(total)


def test_a_broken_off_run_is_reported_and_a_claim_in_its_summary_is_ignored(seeds, cli, tmp_path):
    run = shutil.copytree(next(iter(seeds)), tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"verdict": "harness"}))
    assert "| weights |" in cli("report", run).out
    (run / "summary.json").unlink()
    shutil.rmtree(run / "weights")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "rew')
    assert cli("report", run).code == 0
    page = (run / "report.html").read_text()
    assert "No audit was possible" in page
    assert "has not written its summary" in page


def test_a_report_overwrites_no_other_kind_of_file(seeds, cli, tmp_path):
    run = next(iter(seeds))
    assert cli("report", run, f"--out={run}/summary.json").code == 2
    assert cli("report", tmp_path / "nowhere").code == 2
    assert json.loads((run / "summary.json").read_text())["steps"] == 2


def test_seeds_are_averaged_step_by_step_though_their_curves_have_gaps():
    first = [Point(8, 1.0, 1), Point(16, 2.0, 2)]
    second = [Point(20, 4.0, 2), Point(30, 8.0, 3)]
    assert mean_curve([first, second]) == [Point(18, 3.0, 2)]


def test_a_band_widens_by_the_spread_of_the_seeds():
    def band(*scores):
        seeds = [[Point(8, score, 1, (score - 0.03, score + 0.03))] for score in scores]
        return mean_curve(seeds)[0].band

    assert band(0.5, 0.5, 0.5) == pytest.approx((0.47, 0.53))
    # Student's margin for these three is 4.303 * 0.1 / sqrt(3) = 0.2484.
    assert band(0.4, 0.5, 0.6) == pytest.approx((0.2498, 0.7502), abs=1e-4)
