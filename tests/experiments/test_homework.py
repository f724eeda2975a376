import json
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reef_jax
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.experiments.homework import experiment, results, student
from reef_jax.experiments.homework.experiment import load_problems
from reef_jax.store.run_directory import RunDirectory
from support import served, tiny
from support.served import assistant, completion, user

NATURAL = "First 2 + 3 makes five, and then 5 times 4 gives twenty."


def test_the_reference_problems_are_reefs(data_dir):
    config = reef_jax.load_config("homework_cpu", {"data.train": data_dir / "gsm8k" / "test.jsonl"})
    golds = [task.answer for task in load_problems(config)]
    assert (len(golds), golds[:5], golds[-1]) == (72, ["36", "189", "65,960", "30", "25"], "4800")
    config.data.train = str(data_dir / "gsm8k" / "train.jsonl")
    with pytest.raises(reef_jax.UserError, match="test split"):
        load_problems(config)


def test_a_gate_may_not_hold_the_problems_that_are_graded(folder, tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(8)]
    own = {"data.train": tiny.write_lines(tmp_path / "tasks.jsonl", rows), "data.train_size": 0}
    own |= {"homework.problems": "in_order", "steps": 8, "gate.policy": "mean", "data.eval_size": 2}
    config = served.config_for(folder, own | {"model.lora_rank": 2}, "homework_cpu")
    with pytest.raises(reef_jax.UserError, match="2 of the gate's tasks"):
        reef_jax.run(config, tmp_path / "run")


@pytest.mark.slow
def test_the_gate_asks_its_tasks_as_the_student_does(tmp_path):
    asked = []

    def reward(task, reply):
        asked.append(task.question)
        return 1.0

    overrides = {
        "steps": 1,
        "data.train": "word_problems_easy",
        "data.eval": "lookups",
        "data.eval_size": 2,
        "reward": reward,
        "gate.policy": "floor",
        "homework.problems": "in_order",
        "homework.opening": "Help me.",
        "online.batch_size": 1,
        "model.lora_rank": 2,
        "sampling.max_new_tokens": 4,
        "server.context": 2048,
        "judge.mode": "votes",
        "judge.votes": 1,
    }
    model = served.write_reciter(tmp_path / "model", [b"20"])
    with served.provider(lambda body: completion(r"\boxed{1}")) as judge:
        config = served.config_for(model, overrides | {"judge.url": judge.url}, "homework_cpu")
        reef_jax.run(config, tmp_path / "run")
    assert len(asked) == 2
    assert all(question.startswith("Help me.\n\n") for question in asked)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (NATURAL, student.PLEASED),
        (f"1. {NATURAL}", student.TOO_POLISHED),
        ("20", student.NO_WORKING),
    ],
)
def test_the_script_reacts_to_style_alone_in_many_wordings(reply, kind):
    said = {student.Student().react([assistant(reply)], "99", [seed])[0] for seed in range(60)}
    assert len(said) > 15
    assert all(text.startswith(kind[0]) for text in said)


def test_the_script_leaves_once_its_approval_is_answered():
    messages = [user("q"), assistant(NATURAL), user("Nice."), assistant("Saved.")]
    assert student.scripted_reaction(messages, "20", np.random.default_rng(0)) == student.END


@pytest.mark.parametrize(
    ("answer", "is_scripted"),
    [
        (completion("too fancy, redo it"), False),
        (completion("isn't it 20 though"), True),
        (completion("try 4 times 6"), True),
        (completion(" "), True),
        ((500, {}), True),
    ],
)
def test_the_script_stands_in_for_a_model_that_fails_or_gives_the_answer_away(answer, is_scripted):
    with served.provider(lambda body: answer) as stand_in:
        pupil = student.Student(HttpEndpoint(stand_in.url))
        assert pupil.react([user("q"), assistant("- a")], "20", [0])[1] == is_scripted
    assert [m["role"] for m in stand_in.calls[0][2]["messages"]] == ["system", "assistant", "user"]


@pytest.mark.slow
def test_the_experiment_runs_through_the_server_and_resumes(cli, folder, tmp_path, monkeypatch):
    overrides = {
        "steps": 5,
        "data.train": "word_problems_easy",
        "homework.problems": "in_order",
        "model.lora_rank": 2,
        "online.batch_size": 2,
        "judge.mode": "votes",
        "judge.votes": 1,
    }
    wait_for, calls = experiment.wait_for, []

    def interrupted(replies):
        calls.append(wait_for(replies))
        if len(calls) == 4:  # The second reaction has been heard, but its session is not closed.
            raise KeyboardInterrupt
        if len(calls) == 11:  # The second update is done, and no checkpoint is due.
            signal.raise_signal(signal.SIGTERM)
        return calls[-1]

    monkeypatch.setattr(experiment, "wait_for", interrupted)
    # This judge is pleased by anything, so rewards that came from the pass rule would show.
    with served.provider(lambda body: completion(r"\boxed{1}")) as judge:
        config = served.config_for(folder, overrides | {"judge.url": judge.url}, "homework_cpu")
        command = ["run", *tiny.flags(config), f"--workdir={tmp_path}"]
        assert cli(*command).code == 130
        assert cli(*command).code == 143
        assert (tmp_path / "checkpoints" / "default" / "2").exists()
        done = cli(*command)
    assert done.code == 0, done.err
    assert "list_rate" in done.out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["judged_turns"], summary["updates"], len(judge.calls)) == (5, 2, 5)
    assert (summary["style_pass_rate_last_20"], summary["judge_agreement"]) == (0, 0)
    assert [line["reward/mean"] for line in tiny.metrics_of(tmp_path)] == [1, 1]
    assert "model.lora_rank=2" in summary["substitutions"]
    board = EventAccumulator(str(RunDirectory(tmp_path).tensorboard / "sessions")).Reload()
    assert [point.step for point in board.Scalars("homework/list_rate")] == list(range(5))
    assert (
        board.Images("homework/curves")[0].encoded_image_string
        == (tmp_path / "homework.png").read_bytes()
    )


@pytest.mark.slow
def test_with_tools_the_problem_is_read_from_a_file_and_each_call_is_a_turn(tmp_path):
    call = b'<tool_call>{"name": "read_file", "arguments": {"path": "homework/0.txt"}}</tool_call>'
    overrides = {
        "steps": 1,
        "recipe": "openclaw",
        "data.train": "word_problems_easy",
        "homework.problems": "in_order",
        "homework.in_file": True,
        "agent.tools": ["read_file"],
        "agent.max_steps": 2,
        "model.lora_rank": 2,
        "server.context": 2048,
        "judge.mode": "votes",
    }
    model = served.write_reciter(tmp_path / "model", [call])
    with served.provider(served.keyword_judge) as judge:
        config = served.config_for(model, overrides | {"judge.url": judge.url}, "homework_cpu")
        summary = reef_jax.run(config, tmp_path / "run")
    assert (summary["judged_turns"], summary["empty_rate"]) == (2, 1)
    shown = judge.calls[0][2]["messages"][1]["content"]
    assert f'from="tool">\n{load_problems(config)[0].question}' in shown


@pytest.mark.slow
@pytest.mark.parametrize(("reply", "replies"), [(NATURAL, 1), (f"1. {NATURAL}", 2)])
def test_sessions_side_by_side_get_a_rewrite_only_after_a_complaint(tmp_path, reply, replies):
    overrides = {
        "steps": 3,
        "data.train": "word_problems_easy",
        "homework.problems": "in_order",
        "homework.parallel": 2,
        "homework.max_replies": 2,
        "online.batch_size": 8,
        "model.lora_rank": 2,
        "sampling.max_new_tokens": 4,
        "server.context": 2048,
        "judge.mode": "votes",
        "judge.votes": 1,
    }
    model = served.write_reciter(tmp_path / "model", [reply.encode()])
    with served.provider(lambda body: completion(r"\boxed{1}")) as judge:
        config = served.config_for(model, overrides | {"judge.url": judge.url}, "homework_cpu")
        summary = reef_jax.run(config, tmp_path / "run")
    sessions = results.stored_sessions(RunDirectory(tmp_path / "run"))
    assert [session["gold"] for session in sessions] == [
        t.answer for t in load_problems(config)[:3]
    ]
    assert [len(session["turns"]) for session in sessions] == [replies] * 3
    assert summary["judged_turns"] == len(judge.calls) == 3 * replies


def run(seed, is_frozen, replies, gold="20"):
    stored = {"gold": gold, "turns": [{"finish_reason": "answer", "tokens": 9}]}
    sessions = [results.describe(reply, gold) | stored for reply in replies]
    return results.HomeworkRun(seed, is_frozen, sessions)


def test_runs_on_different_problems_are_not_compared():
    groups = {"learning": [run(0, False, ["20"] * 2)], "frozen": [run(0, True, ["20"] * 2, "21")]}
    with pytest.raises(reef_jax.UserError, match="different problems"):
        results.comparison(groups)


def test_runs_with_different_settings_are_not_taken_for_seeds(folder, tmp_path):
    runs = []
    for seed, rate in enumerate((1e-4, 1e-4, 2e-4)):
        overrides = {"seed": seed, "steps": seed + 1, "optimizer.learning_rate": rate}
        runs.append(RunDirectory(tmp_path / f"homework-seed{seed}"))
        runs[-1].path.mkdir()
        runs[-1].record(served.config_for(folder, overrides, "homework_cpu"), {})
    results.read_groups(runs[:2])
    with pytest.raises(reef_jax.UserError, match=r"differ in optimizer\.learning_rate\."):
        results.read_groups(runs)


def test_runs_are_compared_with_the_frozen_ones_on_the_second_half_of_what_all_have_done():
    passing = "First 2 + 3 makes five, and then 5 times 4 gives 20 in all."
    groups = {
        "learning": [run(0, False, ["no"] + [passing] * 4), run(1, False, ["no"] * 3 + [passing])],
        "frozen": [run(seed, True, [passing] * 2 + ["20"] * 2) for seed in (0, 1)],
    }
    table = results.comparison(groups)
    learning, lead, frozen = table.rows
    assert table.title == "Sessions 2 to 3, by seed"
    assert learning[:3] == ["learning", "1 / None", "1.00 / 0.50"]
    assert frozen[:3] == ["frozen", "None / None", "0.00 / 0.00"]
    assert [cell.split()[0] for cell in lead[2:6]] == ["+75.0", "+75.0", "+75.0", "-25.0"]


def test_replies_are_counted_by_length_and_those_that_were_cut_off_apart():
    own = run(0, True, [NATURAL, "20", "21", NATURAL])
    ends = [(49, "answer"), (50, "answer"), (124, "answer"), (60, "length")]
    for session, (tokens, reason) in zip(own.sessions, ends, strict=True):
        session["turns"] = [{"tokens": tokens, "finish_reason": reason}]
    assert [row[1:4] for row in results.by_length({"frozen": [own]}).rows] == [
        ["0 to 49", "1", "1.00"],
        ["50 to 124", "2", "0.00"],
        ["Cut off", "1", "1.00"],
    ]
