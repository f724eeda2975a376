"""The arms on the tiny model, with a scripted proposer at a URL."""

import itertools
import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reef_jax
from reef_jax import UserError, load_config
from reef_jax.core import preemption
from reef_jax.core.releases import content_id
from reef_jax.experiments.two_loops import schedule
from reef_jax.sampling.local_endpoint import LocalEndpoint
from reef_jax.store.files import read_json, write_json
from reef_jax.store.run_directory import RunDirectory
from support import searches, served, tiny

pytestmark = pytest.mark.slow

BUDGET = 48
VERDICTS = {
    "frozen": "nothing",
    "prompt": "harness",
    "harness": "harness",
    "weights": "weights",
    "both": "both",
}
MARKUP = "<script>alert(1)</script>"


def new_skill(body):
    """It depends on the request alone, as an exact resume needs."""
    number = len(json.dumps(body))
    return searches.form(name="sums", description="For sums.", content=f"{MARKUP} {number}")


@pytest.fixture(scope="module")
def proposer():
    with served.provider(new_skill) as provider:
        yield provider


@pytest.fixture(scope="module")
def configured(folder, proposer, tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    small = {
        "steps": 40,
        "two_loops.harness_recipe": "reefine",
        "two_loops.budget": BUDGET,
        "two_loops.prompt": "Be brief.",
        "optimizer.learning_rate": 0.1,  # Enough to change a greedy reply.
        "two_loops.other": searches.write_tasks(root / "other.jsonl", range(700, 703)),
        "data.train": searches.write_tasks(root / "train.jsonl", range(100, 120)),
        "data.train_size": 0,
        "data.eval": searches.write_tasks(root / "sealed.jsonl", range(900, 906)),
        "data.eval_size": 6,
        "eval.pass_reward": 0.5,
        "search.select_size": 3,
        "search.batch_size": 3,
        "gate.policy": "always",
        "proposer.url": proposer.url,
        "proposer.format": "json",
    }
    return lambda changes=(): tiny.recipe_config("two_loops", folder, small | dict(changes))


@pytest.fixture(scope="module")
def finished(configured, tmp_path_factory, one_device):
    workdir = tmp_path_factory.mktemp("comparison") / "run"
    return workdir, reef_jax.run(configured(), workdir)


def test_each_arm_moves_only_what_it_may_and_the_audit_agrees(finished, cli):
    workdir, summary = finished
    for arm, verdict in VERDICTS.items():
        audit = json.loads(cli("audit", workdir / arm, "--json").out)
        assert audit["verdict"] == summary["arms"][arm]["verdict"] == verdict
        assert (audit["parameters_moved"] > 0) == (arm in ("weights", "both"))
        assert read_json(workdir / arm / "summary.json")["eval_size"] == 6
    assert len({arm["eval_before"] for arm in summary["arms"].values()}) == 1
    assert summary["arms"]["frozen"]["eval_gain"] == 0
    assert summary["arms"]["both"]["other"]["eval_size"] == 3
    gains = {name: arm["eval_gain"] for name, arm in summary["arms"].items()}
    expected = pytest.approx(gains["weights"] - gains["harness"])
    assert summary["pairs"]["weights - harness"]["gain"] == expected
    assert "Name an arm" in cli("audit", workdir).err


def test_another_seed_takes_the_first_scores_of_a_twin_and_of_no_other_run(
    finished, configured, tmp_path
):
    twin = shutil.copytree(finished[0], tmp_path / "twin")
    marked = read_json(twin / "frozen/evaluations/sealed.json")
    for task in marked["sides"][0]:
        task["episodes"][0]["score"] = 7.0
    write_json(twin / "frozen/evaluations/sealed.json", marked)
    prompted = read_json(twin / "prompt/evaluations/sealed.json")
    prompted["sides"][1][0]["episodes"][0]["score"] = 8.0
    write_json(twin / "prompt/evaluations/sealed.json", prompted)
    same = {"eval.before_from": str(twin), "seed": 1}
    with pytest.raises(UserError, match=r"differs in sampling\.max_new_tokens"):
        reef_jax.run(configured(same | {"sampling.max_new_tokens": 5}), tmp_path / "unlike")
    reef_jax.run(configured(same), tmp_path / "second")
    before, after = read_json(tmp_path / "second/weights/evaluations/sealed.json")["sides"]
    assert before == marked["sides"][0]
    assert all(task["episodes"][0]["score"] <= 1 for task in after)
    borrowed = read_json(tmp_path / "second/prompt/evaluations/sealed.json")["sides"]
    assert borrowed == [before, prompted["sides"][1]]


def test_a_crossed_score_is_that_of_one_arms_weights_under_anothers_harness(
    finished, tmp_path, cli
):
    workdir, summary = finished
    crossed = read_json(workdir / "crossed.json")["scores"]
    assert list(crossed) == ["frozen", "harness", "both"]
    assert all(list(own) == ["frozen", "weights", "both"] for own in crossed.values())

    def stored(weights, harness):
        heads = [RunDirectory(workdir / arm).releases().newest() for arm in (weights, harness)]
        content = content_id(heads[0].weights, heads[1].files)[:16]
        return [
            t["episodes"][0]
            for t in read_json(workdir / f"scores/sealed-{content}.json")["sides"][0]
        ]

    cli("export", workdir / "harness", tmp_path / "files", "--harness")
    cli("export", workdir / "weights", tmp_path / "adapter", "--adapter")
    alone = RunDirectory(workdir / "weights").config()
    alone.model.name = str(tmp_path / "adapter")
    alone.harness.folder = str(tmp_path / "files")
    done = cli("eval", *tiny.flags(alone), f"--replies={tmp_path}/replies.json")
    assert done.code == 0, done.err
    replies = [task["replies"][0] for task in read_json(tmp_path / "replies.json")["tasks"]]
    episodes = stored("weights", "harness")
    assert [episode["answer"] for episode in episodes] == replies
    assert [episode["answer"] for episode in stored("frozen", "harness")] != replies
    assert MARKUP in episodes[0]["opening"][0]["content"]
    assert crossed["harness"]["weights"] == [episode["score"] >= 0.5 for episode in episodes]
    gains = {name: arm["eval_gain"] for name, arm in summary["arms"].items()}
    shares = summary["shares"]
    assert shares["in turns"]["together"]["gain"] == pytest.approx(gains["both"])
    assert shares["apart"]["harness"]["gain"] == pytest.approx(gains["harness"])
    assert shares["apart"]["weights"]["gain"] == pytest.approx(gains["weights"])


def test_every_family_has_a_point_for_each_round(finished):
    arm = finished[1]["arms"]["weights"]
    for family in (arm, arm["other"]):
        assert [point["rollouts"] for point in family["curve"]] == [0, BUDGET / 2, BUDGET]


def test_one_arm_can_run_alone_to_be_tuned(configured, tmp_path, cli):
    changes = {"two_loops.arms": ["weights"], "two_loops.prompt": "", "two_loops.budget": 16}
    summary = reef_jax.run(configured(changes), tmp_path)
    assert (list(summary["arms"]), summary["shares"]) == (["frozen", "weights"], {})
    assert summary["eval_after"] == summary["arms"]["weights"]["eval_after"]
    assert "Which loop" not in (tmp_path / "report.html").read_text()


def test_both_alternates_in_one_history_and_keeps_what_the_other_loop_made(finished):
    releases = RunDirectory(finished[0] / "both").releases().all()
    changes = [
        (new.weights != old.weights, new.files != old.files)
        for old, new in itertools.pairwise(releases)
        if new.parent == old.id
    ]
    assert len(changes) == len(releases) - 1
    assert [kind for kind, _ in itertools.groupby(changes)] == [(False, True), (True, False)] * 2


def test_no_arm_passes_the_budget_and_every_cost_is_counted(finished):
    spent = {name: arm["spent"] for name, arm in finished[1]["arms"].items()}
    assert not any([*spent.pop("frozen").values(), *spent.pop("prompt").values()])
    for name, costs in spent.items():
        assert BUDGET - 8 < costs["rollouts"] <= BUDGET
        assert min(costs["policy_tokens"], costs["flops"], costs["seconds"]) > 0
        assert (costs["proposer_tokens"] > 0) == (name != "weights")
        assert (costs["trained_tokens"] > 0) == (name != "harness")
        assert tiny.metrics_of(finished[0] / name)[-1]["spent/rollouts"] == costs["rollouts"]


@pytest.mark.parametrize(
    ("harness_recipe", "weight_recipe"),
    [("gepa", "sao"), ("skillclaw", "grpo"), ("meta_harness", "sao")],
)
def test_any_pairing_counts_exactly_the_rollouts_that_ran(
    configured, tmp_path, monkeypatch, harness_recipe, weight_recipe
):
    submit, asked = LocalEndpoint.submit, []

    def noted(self, request, on_delta=None):
        asked.append(request.messages[-1]["content"])
        return submit(self, request, on_delta)

    monkeypatch.setattr(LocalEndpoint, "submit", noted)
    changes = {"two_loops.harness_recipe": harness_recipe, "recipe": weight_recipe}
    changes |= {"two_loops.budget": 24, "two_loops.rounds": 1, "meta_harness.form": "inline"}
    if weight_recipe == "sao":
        changes |= {"loss.ratio": "window", "loss.old_logp": "sampler", "sao.critic_warmup": 0}
        changes["rollout.prompts"] = 4
    arms = reef_jax.run(configured(changes), tmp_path)["arms"]
    spent = [arm["spent"]["rollouts"] for arm in arms.values()]
    assert sum(spent) == sum(question.startswith("Task 1") for question in asked)
    assert 0 < min(spent[2:]) <= max(spent) <= 24
    assert arms["weights"]["verdict"] == "weights"
    assert arms["harness"]["parameters_moved"] == 0


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        ("reef_jax.checkpoints.training:Checkpoints", "save", 7),
        ("reef_jax.experiments.two_loops.arm:Arm", "end_turn", 6),
    ],
)
def test_a_killed_comparison_resumes_to_the_same_releases(
    finished, configured, tmp_path, kill, owner, name, call
):
    kill(configured(), tmp_path, owner, name, call)
    resumed = reef_jax.run(configured(), tmp_path)["arms"]
    for arm, unbroken in finished[1]["arms"].items():
        for key in ("steps", "verdict", "eval_after"):
            assert resumed[arm][key] == unbroken[key]
        assert resumed[arm]["spent"]["rollouts"] == unbroken["spent"]["rollouts"]
        assert resumed[arm]["release"].split("-")[0] == unbroken["release"].split("-")[0]
        steps = [line["step"] for line in tiny.metrics_of(tmp_path / arm)]
        assert steps == list(range(1, unbroken["steps"] + 1))


def test_a_finished_comparison_does_nothing_more(finished, configured, proposer, tmp_path, cli):
    shutil.copytree(finished[0], tmp_path / "run")
    calls = len(proposer.calls)
    done = cli("run", *tiny.flags(configured()), f"--workdir={tmp_path}/run")
    assert "| both - weights |" in done.out, done.err
    assert "| in turns | overlap |" in done.out
    assert len(proposer.calls) == calls
    assert read_json(tmp_path / "run/summary.json") == read_json(finished[0] / "summary.json")


def test_the_report_shows_every_arm_and_leaves_model_text_as_text(finished):
    page = (finished[0] / "report.html").read_text()
    assert "<script" not in page
    assert "+&lt;script&gt;alert(1)&lt;/script&gt;" in page
    assert all(f"moved: {verdict}<" in page for verdict in VERDICTS.values())
    assert page.count(' src="') == page.count(' src="data:image/png;base64,') == 4
    assert "href=" not in page


def test_an_arm_is_scored_and_exported_like_any_run(finished, cli, tmp_path):
    workdir, summary = finished
    for arm in ("harness", "both"):
        done = cli("eval", f"--workdir={workdir / arm}", "--json")
        assert json.loads(done.out)["accuracy"] == summary["arms"][arm]["eval_after"], done.err
    assert cli("export", workdir / "both", tmp_path / "model").code == 0
    assert cli("export", workdir / "both", tmp_path / "files", "--harness").code == 0
    assert MARKUP in (tmp_path / "files/skills/sums/SKILL.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"two_loops.budget": 8}, "Raise it to 32"),
        ({"recipe": "gepa"}, "two_loops.harness_recipe"),
        ({"two_loops.harness_recipe": "grpo"}, "two_loops.harness_recipe"),
        ({"search.budget": 5}, "search.budget has no place"),
        ({"two_loops.arms": ["wieghts"]}, "wieghts"),
        ({"data.eval_size": 0}, "Raise data.eval_size"),
        ({"two_loops.other": "nowhere.csv"}, "nowhere.csv"),
    ],
)
def test_a_bad_comparison_is_refused_before_anything_is_recorded(
    configured, tmp_path, changes, message
):
    with pytest.raises(UserError, match=message):
        reef_jax.run(configured(changes), tmp_path)
    assert not (tmp_path / "config.json").exists()


@given(st.integers(1, 10_000), st.integers(1, 9), st.sampled_from(["harness", "weights", "both"]))
def test_turns_share_the_whole_budget_equally(budget, rounds, arm):
    settings = load_config("base", {"two_loops.budget": budget, "two_loops.rounds": rounds})
    turns = schedule.turns_of(arm, settings.two_loops)
    shares = [b - a for a, b in itertools.pairwise([0, *(turn.until for turn in turns)])]
    assert sum(shares) == budget
    assert max(shares) == math.ceil(budget / len(turns))
    assert sum(turn.ends_round for turn in turns) == rounds


def test_sigterm_in_a_sealed_score_stores_no_bad_score(configured, tmp_path, monkeypatch):
    submit, calls = LocalEndpoint.submit, itertools.count()

    def preempted_once(*arguments):
        if next(calls) in range(5, 7):  # One episode in six may be dropped, and is tried twice.
            preemption.requested.set()
            raise preemption.PreemptedError
        return submit(*arguments)

    monkeypatch.setattr(LocalEndpoint, "submit", preempted_once)
    with pytest.raises(preemption.PreemptedError):
        reef_jax.run(configured(), tmp_path)
    assert not list(tmp_path.glob("scores/*"))
