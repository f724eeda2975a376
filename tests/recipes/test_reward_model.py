"""Training a reward model, and scoring with one."""

import json
import math

import numpy as np
import pytest

import reef_jax
from reef_jax import UserError
from reef_jax.core.releases import SCORE_HEAD
from reef_jax.resources.reward_models import Classifier
from support import tiny
from support.served import assistant, user

PAIRS = [{"prompt": f"Say {n}.", "chosen": "yes", "rejected": f"no {n}"} for n in range(16)]


def config_of(folder, changes=None):
    own = {"data.train": PAIRS, "data.train_size": 0, "data.eval_size": 6, "reward": ""}
    own |= {"steps": 4, "rollout.prompts": 4}
    return tiny.recipe_config("reward_model", folder, own | (changes or {}))


def conversations(side):
    return [[user(row["prompt"]), assistant(row[side])] for row in PAIRS]


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("reward_model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield home / "run", reef_jax.run(config_of(folder), home / "run")


def test_it_comes_to_rank_the_held_out_pairs_and_the_audit_sees_its_head(trained, cli):
    workdir, summary = trained
    assert (summary["eval_measure"], summary["eval_size"]) == ("accuracy", 6)
    assert summary["eval_after"] == 1
    assert summary["parts_after"]["loss"] < 0.8 * math.log(2)
    assert summary["verdict"] == "weights"
    assert SCORE_HEAD in cli("audit", workdir, "--json").out


def test_as_a_reward_it_gives_the_scores_that_it_was_trained_to(trained, folder):
    workdir, summary = trained
    model = Classifier(tiny.config_for(folder), str(workdir))
    margins = np.subtract(*(model.scores(conversations(side)) for side in ("chosen", "rejected")))
    stored = json.loads(sorted(workdir.glob("eval*/*.json"))[-1].read_text())
    asked = {task["question"] for task in stored["tasks"]}
    held_out = [row["prompt"] in asked for row in PAIRS]
    expected = summary["parts_after"]["margin"]
    assert margins[held_out].mean() == pytest.approx(expected, abs=1e-4)


def test_a_policy_trains_against_it(trained, folder, tmp_path):
    config = tiny.recipe_config("ppo", folder, {"reward": f"model:{trained[0]}", "steps": 1})
    assert reef_jax.run(config, tmp_path)["verdict"] == "weights"
    row = tiny.read_lines(next(tmp_path.glob("rollouts/*.jsonl")).read_text())[0]
    [score] = Classifier(config, str(trained[0])).scores([row["messages"]])
    assert row["reward"] == pytest.approx(score, abs=1e-4)


def test_a_reward_model_is_never_taken_for_a_language_model_nor_the_reverse(trained, folder, cli):
    workdir = trained[0]
    assert "holds a reward model" in cli("sample", "Hi", f"--workdir={workdir}").err
    with pytest.raises(UserError, match="reward model or another classifier"):
        tiny.open_model(workdir)
    with pytest.raises(UserError, match="sequence classifier"):
        Classifier(tiny.config_for(folder), str(folder))


def test_a_classifier_with_several_labels_is_refused(folder, tmp_path):
    tensors = tiny.random_tensors(tiny.CONFIG)
    tensors[SCORE_HEAD] = np.ones((2, tiny.CONFIG["hidden_size"]), np.float32)
    name = tiny.CONFIG["architectures"][0].replace("CausalLM", "SequenceClassification")
    model = tiny.write_model(tmp_path / "model", tensors=tensors, architectures=[name])
    with pytest.raises(UserError, match="gives 2 scores"):
        Classifier(tiny.config_for(folder), str(model))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_resume_is_exact(rank, folder, tmp_path):
    whole = reef_jax.run(config_of(folder, {"model.lora_rank": rank}), tmp_path / "whole")
    for steps in (2, 4):
        config = config_of(folder, {"model.lora_rank": rank, "steps": steps})
        parts = reef_jax.run(config, tmp_path / "parts")
    assert parts["parts_after"] == whole["parts_after"]


@pytest.mark.slow
def test_the_three_stages_of_rlhf_each_start_from_the_last(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    chats = [{"messages": turns} for turns in conversations("chosen")]
    sft = tmp_path / "sft"
    reef_jax.run(tiny.recipe_config("sft", folder, {"data.train": chats, "reward": ""}), sft)
    reef_jax.run(config_of(sft), tmp_path / "reward_model")
    changes = {"reward": f"model:{tmp_path / 'reward_model'}", "data.eval_size": 4, "steps": 1}
    summary = reef_jax.run(tiny.recipe_config("ppo:base", sft, changes), tmp_path / "ppo")
    assert (summary["verdict"], summary["eval_measure"]) == ("weights", "reward")
