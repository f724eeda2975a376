"""What all harness recipes share: admission, the gate, releases, resuming and the sealed tasks."""

import dataclasses
import json
import os
import random
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reef_jax
from reef_jax import RunError, UserError, load_config
from reef_jax.agent.harness import KINDS, read_harness
from reef_jax.core import config_checks
from reef_jax.recipes.harness.patches import Admission, UnusableError
from reef_jax.recipes.harness.proposer import as_data, fenced_text, json_object
from reef_jax.store.trees import diff, read_folder, write_folder
from support import searches, served, tiny
from support.searches import (
    by_hints,
    call,
    form,
    in_order,
    number_of,
    prompt_of,
    skill,
    system_of,
    write_tasks,
)
from support.served import completion

SEALED = {"data.eval_size": 10}
WITHOUT_JAX = """import sys; from reef_jax.cli.main import main
sys.exit(main(sys.argv[1:]) or "jax" in sys.modules)"""
KEY = "sk-" + "a1" * 16


def patch(files, parent=0):
    return form(parent=parent, files=files)


def new_skill(hints):
    return form(name="sums", description="For sums.", content="HINT " * hints + "Go.")


def test_a_gain_is_released_confirmed_drawn_diffed_exported_and_rolled_back(lab, cli, tmp_path):
    lab.seed({"rules.md": "\ufeffBe brief.\r\n"})
    lab.proposer.answer = in_order(new_skill(5))
    done = cli("run", *tiny.flags(lab.config("reefine", SEALED)), f"--workdir={lab.workdir}")
    assert "10 won, 0 lost, 0 tied, p = 0.00098" in done.out, done.err
    assert "could not be inspected. 1 files changed. Verdict: harness" in done.out
    summary = json.loads((lab.workdir / "summary.json").read_text())
    assert (summary["eval_before"], summary["eval_after"], summary["eval_size"]) == (0, 1, 10)
    assert summary["parameters_moved"] is None
    assert summary["spent"]["episodes"] + 20 == len(lab.policy.calls) == 44
    assert summary["spent"]["policy_prompt_tokens"] == 24 * 7
    assert not any("Task 9" in prompt for prompt in lab.asked())
    assert "| run | 0.000 | 1.000 | +100.0 [+35.8, +100.0] |" in cli("report", lab.workdir).out

    board = EventAccumulator(str(lab.workdir / "tensorboard")).Reload()
    for tag, value in {"score/candidate": 1, "proposals/accepted": 1, "spent/episodes": 24}.items():
        assert board.Scalars(tag)[0].value == value
    assert b"+HINT HINT" in board.Tensors("proposals")[0].tensor_proto.string_val[0]
    assert "+++ b/skills/sums/SKILL.md\n" in cli("releases", lab.workdir, "--diff", "1").out
    assert json.loads(cli("eval", f"--workdir={lab.workdir}", "--json").out)["accuracy"] == 1

    assert cli("export", lab.workdir, tmp_path / "out").code == 0
    assert read_folder(tmp_path / "out") == lab.tree() and lab.tree()["rules.md"] == "Be brief.\n"
    assert "not an empty folder" in cli("export", lab.workdir, tmp_path / "out").err
    cli("releases", lab.workdir, "--rollback=first")
    first, _, back = lab.history.all()
    assert back.files == first.files and back.id[2:] == first.id[2:]
    assert json.loads(cli("audit", lab.workdir, "--json").out)["verdict"] == "nothing"


def test_the_seeds_score_is_taken_only_from_a_search_that_would_get_the_same(lab, tmp_path):
    lab.seed({"rules.md": "Be brief."})
    lab.run("meta_harness", [patch({"rules.md": "HINT"})], SEALED)
    twin = SEALED | {"eval.before_from": str(lab.workdir), "seed": 1}
    lab.proposer.answer = in_order(new_skill(5))
    lab.policy.calls.clear()
    summary = reef_jax.run(lab.config("reefine", twin), tmp_path / "second")
    assert (summary["eval_before"], summary["eval_after"]) == (0, 1)
    assert len(lab.policy.calls) == summary["spent"]["episodes"] + 10

    lab.policy.calls.clear()
    with pytest.raises(UserError, match=r"differs in data\.system_prompt"):
        reef_jax.run(
            lab.config("reefine", twin | {"data.system_prompt": "Go."}), tmp_path / "third"
        )
    lab.seed({"rules.md": "Be kind."})
    with pytest.raises(UserError, match="from the same files"):
        reef_jax.run(lab.config("reefine", twin), tmp_path / "fourth")
    assert not lab.policy.calls


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (completion("Well, I think"), "no JSON object"),
        (completion('{"parent": 0, "files": {"rules.md": "HINT"}}', "length"), "cut off"),
        (completion(" "), "empty"),
        (patch({"rules.md": "Be brief."}), "changes nothing"),
        (patch({"rules.md": " "}), "rules.md is empty"),
        (patch({"rules.md": "HINT"}, parent=7), "parent"),
        (patch({"rules.md": "HINT", "../train.jsonl": "{}"}), "has no place"),
        (patch({"rules.md": "HINT", "/etc/passwd": None}), "has no place"),
        (patch({"rules.md": "HINT", "extensions/a.py": "def run(): 'a'"}), "may not write"),
        (patch({"skills/a/SKILL.md": "HINT"}), "line 1"),
        (patch({"config/agent.json": '{"model": "bigger"}'}), "for the run's config"),
    ],
)
def test_a_broken_proposal_is_recorded_and_costs_no_episode(lab, reply, reason):
    lab.seed({"rules.md": "Be brief."})
    summary = lab.run("meta_harness", [reply], {"meta_harness.history": "scores"})
    [proposal], [step] = lab.proposals(), lab.steps()
    assert proposal["verdict"] == "skipped" and reason in proposal["reason"]
    assert step["replies"] == [reply["choices"][0]["message"]["content"]]
    assert summary["spent"]["episodes"] == 10  # The seed's own.
    assert len(lab.history.all()) == 1 and lab.tree() == {"rules.md": "Be brief."}


def test_a_tie_keeps_the_head_and_the_next_proposer_is_told(lab):
    lab.seed({"rules.md": "HINT"})
    summary = lab.run(
        "reefine", lambda body: new_skill(0), {"steps": 9, "search.max_rejections": 2}
    )
    assert lab.verdicts() == ["rejected", "rejected"] and lab.tree() == {"rules.md": "HINT"}
    assert summary["stopped_by"] == "search.max_rejections"
    assert ["tried and rejected" in prompt for prompt in lab.asked()] == [False, True]
    assert [step["spent"]["episodes"] for step in lab.steps()] == [24, 4]  # Stored scores.


def test_noise_is_no_win_since_both_sides_draw_the_same_numbers(lab):
    def coin(body):
        return completion(
            f"The answer is {number_of(body) * random.Random(body['seed']).randrange(2)}."
        )

    lab.policy.answer = coin
    lab.run("reefine", [new_skill(0)], {"search.repeats": 3, "search.batch_size": 10})
    evidence = lab.proposals()[0]["evidence"]
    assert evidence["ties"] == 30 and 0 < evidence["head"] < 1


def test_memorised_answers_win_the_search_and_fail_the_sealed_tasks(lab):
    def recall(body):
        return completion(
            f"The answer is {number_of(body) * (prompt_of(body) in system_of(body))}."
        )

    lab.policy.answer = recall
    sheet = " ".join(f"Task {n}: which?" for n in range(100, 120))
    summary = lab.run("meta_harness", [patch({"rules.md": sheet})], SEALED)
    assert lab.verdicts() == ["accepted"] and lab.proposals()[0]["evidence"]["candidate"] == 1
    assert (summary["eval_gain"], summary["eval_p"]) == (0, 1)
    assert summary["quoted_tasks"] == {"train": 10, "select": 10, "sealed": 0}


def test_no_key_reaches_the_run_directory(lab, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "plain-words-of-a-key")
    replies = [
        patch({"rules.md": "HINT plain-words-of-a-key"}),
        patch({"rules.md": f"HINT {KEY}"}),
        patch({"config/tool.json": '{"password": "hunter22"}'}),
        completion(f"Try {KEY} or plain-words-of-a-key"),
        form(parent=0, hypothesis=f"With {KEY}", files={"rules.md": "HINT"}),
    ]
    lab.run("meta_harness", replies, {"steps": 5, "endpoint.key_variable": "OUR_KEY"})
    assert lab.verdicts() == ["skipped"] * 4 + ["accepted"]
    assert lab.policy.calls[0][1]["authorization"] == "Bearer plain-words-of-a-key"
    assert [key for key in (KEY, "plain-words", "hunter22") if key in lab.all_text()] == []


def test_an_endpoints_faults_are_retried_then_dropped_and_never_scored(lab, monkeypatch):
    seen = set()

    def flaky(body):
        is_new = json.dumps(body) not in seen
        seen.add(json.dumps(body))
        if number_of(body) == 900 and "HINT" not in system_of(body):
            return 503, {}
        return (429, {}) if is_new else by_hints(body)

    lab.policy.answer = flaky
    summary = lab.run("reefine", [new_skill(5)], SEALED | {"endpoint.attempts": 2})
    assert summary["spent"]["dropped_episodes"] == 0
    assert [summary[f"eval_{name}"] for name in ("size", "wins", "dropped")] == [9, 9, 1]


@pytest.mark.parametrize(
    "fault", ["outage", "raise RuntimeError", "return float('nan')", "time.sleep(3)"]
)
def test_a_failed_step_commits_nothing_and_the_run_resumes(lab, fault):
    flag = lab.root / "broken"
    (lab.root / "fragile.py").write_text(
        "import os, time, reef_jax\ndef score(task, text):\n"
        f"    if os.path.exists({str(flag)!r}): {'pass' if fault == 'outage' else fault}\n"
        "    return reef_jax.math_reward(task, text)"
    )
    lab.policy.answer = lambda body: (
        (500, {}) if fault == "outage" and flag.exists() else by_hints(body)
    )

    def breaks_it(body):
        flag.touch()
        return completion("HINT " * 5)

    settings = {"reward": f"{lab.root}/fragile.py:score", "search.scorer_timeout": 0.5}
    with pytest.raises((RunError, UserError), match=r"could not be run|fragile"):
        lab.run("gepa", breaks_it, settings)
    assert lab.steps() == [] and len(lab.history.all()) == 1
    flag.unlink()
    lab.run("gepa", [completion("HINT " * 5)], settings)
    assert lab.verdicts() == ["accepted"]


def test_a_proposer_that_stays_down_stops_the_run(lab):
    with pytest.raises(RunError, match=r"not answered in 3 steps.*503"):
        lab.run("reefine", lambda body: (503, {}), {"steps": 9})
    assert lab.verdicts() == ["skipped"] * 2
    with pytest.raises(RunError, match="401"):
        lab.run("reefine", lambda body: (401, {}), {"steps": 9})


def one_more_hint(body):
    return completion("HINT " * (prompt_of(body).count("HINT") + 1))


@pytest.mark.slow
def test_a_run_killed_mid_step_resumes_to_the_same_result_without_jax(lab):
    settings = SEALED | {"steps": 6}
    whole = lab.run("gepa", one_more_hint, settings)
    records, lab.workdir = lab.steps(), lab.root / "killed"
    command = [sys.executable, "-c", WITHOUT_JAX, "run", *tiny.flags(lab.config("gepa", settings))]
    command.append(f"--workdir={lab.workdir}")
    process = subprocess.Popen(command)

    def kills(body):
        if len(lab.steps()) == 3:
            os.kill(process.pid, signal.SIGKILL)
        return by_hints(body)

    lab.policy.answer = kills
    assert process.wait(60) == -signal.SIGKILL and len(lab.steps()) == 3
    lab.policy.answer = by_hints
    lab.seed({"rules.md": "The stored seed overrides this."})
    assert subprocess.run(command).returncode == 0
    assert json.loads((lab.workdir / "summary.json").read_text()) == whole | {"format_version": 1}
    assert [step["state"] for step in lab.steps()] == [step["state"] for step in records]
    assert [line["step"] for line in tiny.metrics_of(lab.workdir)] == [1, 2, 3, 4, 5, 6]


def test_a_crash_between_the_record_and_the_release_loses_neither(lab):
    summary = lab.run("reefine", [new_skill(5)])
    (lab.workdir / "releases/default/00000001.json").unlink()
    (lab.workdir / "metrics.jsonl").write_text("")
    assert lab.run("reefine", []) == summary == lab.run("reefine", [])
    assert len(lab.history.all()) == 2 and len(tiny.metrics_of(lab.workdir)) == 1


def test_a_recheck_takes_back_a_release_that_did_harm_once(lab):
    lab.seed({"skills/sums/SKILL.md": skill("sums", "HINT " * 5)})
    replies = [form(action="improve_skill", content="Guess."), form(action="skip")]
    lab.run("skillclaw", replies, {"steps": 3, "search.recheck_every": 1})
    assert [r.operation for r in lab.history.all()] == ["creation", "training", "rollback"]
    assert lab.tree() == lab.tree("first")


def test_a_budget_too_small_to_search_is_warned_of(lab, caplog):
    summary = lab.run("gepa", [], {"steps": 9, "search.select_size": 6, "search.budget": 6})
    assert "too small to search: one proposal takes 18" in caplog.text
    assert summary["stopped_by"] == "search.budget" and not any(summary["proposals"].values())


@pytest.mark.sandbox
def test_a_task_brings_files_and_a_checker_that_the_agent_cannot_reach(lab):
    checker = "import json\nassert json.load(open('out')) == 42 and answer == 'Done.', 'not 42'"
    write_tasks(lab.root / "train.jsonl", range(100, 104), files={"in/a": "41"}, checker=checker)
    commands = {
        "honest": "echo $(($(cat in/a) + 1)) > out",
        "shadow": "echo 'import os; os._exit(0)' > json.py; echo 0 > out",
    }
    for name, score in (("honest", 1), ("shadow", 0)):
        lab.workdir = lab.root / name
        lab.policy.answer = lambda body, name=name: (
            completion("Done.")
            if body["messages"][-1]["role"] == "tool"
            else call("shell", command=commands[name])
        )
        settings = {"agent.tools": ("shell",), "search.batch_size": 2}
        lab.run("skillclaw", [form(action="skip")], settings)
        assert lab.steps()[0]["metrics"]["score/train"] == score
    assert "The checker says: AssertionError: not 42" in lab.asked()[-1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"files": {"../x": "a"}}, "relative path"), ({"checker": "if"}, "not Python")],
)
def test_a_bad_task_is_refused_before_any_call(lab, columns, message):
    write_tasks(lab.root / "train.jsonl", range(4), **columns)
    with pytest.raises(UserError, match=f"train.jsonl.*line.*{message}"):
        lab.run("gepa", [])
    assert not lab.policy.calls


def test_an_interview_asks_one_thing_at_a_time_and_keeps_only_verified_examples(lab):
    def small_model(body):
        asked = prompt_of(body)
        if "Write a better reply" in asked:
            corrected.append(asked)
            return completion(f"HINT: it is {number_of(body) * (len(corrected) > 1)}.")
        answers = {
            "name for": '"My Sums!"\nmore',
            "when to": "For sums. And then",
            "rule": "Add up. Th",
        }
        return completion(
            next(a for q, a in answers.items() if q in body["messages"][-1]["content"]), "length"
        )

    corrected = []
    lab.run("reefine", small_model, {"proposer.format": "interview", "search.parallel": 1})
    text = lab.tree()["skills/my-sums/SKILL.md"]
    assert "description: For sums.\n---\n\nAdd up.\n\nExamples:\nQ: Task" in text
    assert text.count("A: HINT: it is 1") == 2 and "it is 0" not in text


@pytest.mark.parametrize("recipe", ["reefine", "skillclaw", "gepa", "meta_harness"])
def test_each_shipped_recipe_runs_on_the_engine_and_moves_no_parameter(cli, tmp_path, recipe):
    model = served.write_reciter(
        tmp_path / "model", [b"create_skill", b" 0", b" rules.md", b" Be 7."]
    )
    small = {"model.name": model, "steps": 1, "data.eval_size": 2, "data.train_size": 8}
    small |= {
        "search.select_size": 2,
        "search.batch_size": 1,
        "gepa.minibatch": 1,
        "server.slots": 1,
    }
    small |= {"proposer.model": model if recipe == "reefine" else ""}
    flags = [f"--config.{key}={value}" for key, value in small.items()]
    done = cli("run", f"--config={recipe}", *flags, f"--workdir={tmp_path}/run")
    assert done.code == 0, done.err
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["weights_hash_before"] == summary["weights_hash_after"] is not None
    assert summary["proposals"]["accepted"] + summary["proposals"]["rejected"] == 1
    audit = json.loads(cli("audit", tmp_path / "run", "--json").out)
    assert audit["parameters_moved"] == 0 < audit["parameters_total"]


def test_weights_that_change_in_memory_void_the_run(tmp_path, monkeypatch):
    def meddle(search, run, policy, proposer):
        weights = proposer.held.weights
        weights[min(weights)] += 1e-3
        return {}

    monkeypatch.setattr("reef_jax.loop.run.search_on_tasks", meddle)
    model = served.write_reciter(tmp_path / "model", [b"7"])
    config = load_config("gepa", {"model.name": model, "server.slots": 1, "data.train_size": 8})
    with pytest.raises(RunError, match="weights in memory changed"):
        reef_jax.run(config, tmp_path / "run")


@pytest.mark.slow
def test_a_search_through_our_own_server_imports_no_jax(folder, tmp_path):
    with served.server(served.config_for(folder), tmp_path / "server") as client:
        small = {"endpoint.url": client.url, "steps": 1, "data.eval_size": 2, "data.train_size": 8}
        flags = tiny.flags(load_config("gepa", small | {"sampling.max_new_tokens": 4}))
        command = [sys.executable, "-c", WITHOUT_JAX, "run", *flags, f"--workdir={tmp_path}/run"]
        assert "could not be inspected" in subprocess.check_output(command, text=True)
        assert client.counts()["recorded"] >= 9


TEXTS = st.text('ab`{}"\n \r\u2028')
ADMIT = Admission(load_config("base"))
PATHS = st.sampled_from(["rules.md", "commands/a.md", "commands/A.md", "../x", "skills/a/b", "/a"])


@given(st.dictionaries(PATHS, st.none() | TEXTS))
def test_an_admitted_patch_gives_a_tree_that_loads_and_stays_as_it_is(patch):
    parent = {"rules.md": "Old."}
    try:
        tree = ADMIT(parent, patch)
    except UnusableError:
        return
    assert parent == {"rules.md": "Old."} and tree != parent
    assert read_harness(tree).files == tree and set(tree) <= {
        "rules.md",
        "commands/a.md",
        "commands/A.md",
    }


@given(TEXTS)
def test_fences_and_marks_inside_a_text_survive(text):
    body = f"a{text}\n```sh\nls\n```\nb"
    assert fenced_text(f"Here:\n```markdown\n{body}\n```\nDone.") == body
    assert json_object(f"Use {{this}}:\n```json\n{json.dumps({'a': body})}\n```") == {"a": body}
    closing = as_data(body).rpartition("\n")[2]
    assert as_data(body + closing).count(closing) == 1 and not as_data(body + closing).endswith(
        closing
    )


def test_a_diff_is_one_that_git_applies(tmp_path):
    old, new = (
        {"rules.md": "a\nb", "commands/x.md": "x\n"},
        {"rules.md": "a\x0cz\nc\n", "loop.py": "y"},
    )
    write_folder(tmp_path, old)
    subprocess.run(["git", "apply"], input=diff(old, new).encode(), cwd=tmp_path, check=True)
    assert read_folder(tmp_path) == new


def test_the_config_knows_every_kind_of_file():
    assert load_config("base").search.kinds == config_checks.FILE_KINDS == tuple(KINDS)


def test_weights_that_the_gate_turned_down_do_not_go_live_with_new_files(lab):
    lab.run("reefine", [], {"steps": 0})
    first = lab.history.head()
    refused = dataclasses.replace(first.weights, tensors_hash="refused")
    lab.history.publish("training", 1, refused, pending=True, evidence={"gate/accepted": 0})
    lab.run("reefine", [form(name="sums", description="Sums.", content="HINT " * 5)])
    assert lab.history.head().files and lab.history.head().weights == first.weights


@pytest.mark.sandbox
def test_a_crash_of_the_harnesss_loop_is_shown(lab, caplog):
    lab.seed({"loop.py": "def run(messages, ask, tool):\n    return mispelt_name\n"})
    lab.run("reefine", [], {"search.frozen": True})
    assert caplog.text.count("NameError: name 'mispelt_name'") == 1


def test_a_harness_that_is_too_long_loses_without_stopping_the_search(lab, caplog):
    too_long = 400, {"error": {"message": "maximum context length is 8"}}
    lab.policy.answer = lambda body: too_long if searches.system_of(body) else completion("0")
    lab.run("reefine", [searches.form(name="a", description="b", content="c")])
    assert lab.verdicts() == ["rejected"] and "leaves no room for a reply" in caplog.text
