"""What a judged turn does to the weights."""

import numpy as np
import pytest

from reef_jax import UserError, load_config
from reef_jax.core.endpoint import Query
from reef_jax.learning.scorer import LocalScorer, relative_change
from reef_jax.recipes.weights.openclaw import OpenClaw, Teaching, with_hint
from reef_jax.resources import models
from reef_jax.store.records import Record, Status
from support import served, tiny
from support.served import assistant, user

HINT, REPLY = "Answer in one word.", tiny.ids(10)


class Student:
    def __init__(self, folder):
        overrides = {
            "model.lora_rank": 2,
            "optimizer.learning_rate": 2e-3,
            "loss.tis_cap": 0.0,
            "train.min_row_tokens": 128,
        }
        self.config = served.config_for(folder, overrides, "serve_openclaw")
        self.model = models.open_model(self.config, models.configured_lora(self.config))
        self.base = self.model.load_base(np.float32)
        self.learner, self.start = models.make_learner(self.config, self.model.policy, self.base)
        self.prompt = self.model.chat.encode([user("Why?")])

    def scorer(self, params):
        return LocalScorer(self.config.train, self.model.policy, self.base | params)

    def teach(self, reward, hints=(), steps=1, context=512, **settings):
        openclaw = served.load_config(
            "base", {f"openclaw.{k}": v for k, v in settings.items()}
        ).openclaw
        teaching = Teaching(openclaw, self.model.chat, self.scorer(self.start), context)
        sampled = {
            "prompt_ids": self.prompt,
            "token_ids": REPLY,
            "logprobs": [-5.0] * 10,
            "temperature": 0.6,
        }
        content = {
            "request": {"messages": [user("Why?")], "tools": [], "options": {}},
            "training": sampled,
        }
        notes = {"reward": reward, "hints": hints}
        turn = Record(0, "s", "r", "inference", 0.0, None, 0, Status.QUEUED, None, content, notes)
        state, history = self.learner.init(self.start), []
        for _ in range(steps):
            samples, metrics = teaching.samples([turn], self.scorer(state.params))
            state, learned = self.learner.update(state, samples)
            history.append(metrics | learned)
        return state.params, history

    def logp(self, params):
        return self.scorer(params)([Query(self.prompt, REPLY, 0.6)])[0].logp.sum()


@pytest.fixture(scope="module")
def student(folder):
    return Student(folder)


@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_one_turn_alone_moves_its_replys_log_prob_by_the_rewards_sign(student, reward):
    params, _ = student.teach(reward, teacher_weight=0.0)
    assert reward * (student.logp(params) - student.logp(student.start)) > 0.01


@pytest.mark.parametrize(("reward", "share"), [(1.0, 0.5), (-1.0, 0.25)])
def test_approvals_and_rejections_each_have_a_weight_that_scales_their_gradient(
    student, reward, share
):
    _, [whole] = student.teach(reward, teacher_weight=0.0)
    weights = {"approved_weight": 0.5, "rejected_weight": 0.25}
    _, [scaled] = student.teach(reward, teacher_weight=0.0, **weights)
    assert scaled["grad_norm"] == pytest.approx(share * whole["grad_norm"], rel=1e-4)


def test_at_the_starting_weights_an_anchor_has_no_gradient(student):
    _, [metrics] = student.teach(1.0, reward_weight=0.0)
    assert (metrics["grad_norm"], metrics["teacher/hinted"]) == (0, 0)


@pytest.mark.parametrize("teaching", ["topk", "token"])
def test_a_hint_that_the_policy_never_sees_draws_it_towards_the_teacher(student, teaching):
    before = {name: np.array(tensor) for name, tensor in (student.base | student.start).items()}
    _, history = student.teach(1.0, [HINT], steps=12, reward_weight=0.0, teaching=teaching)
    assert history[-1]["teacher/gap"] < 0.9 * history[0]["teacher/gap"]
    assert all(np.array_equal(before[k], v) for k, v in (student.base | student.start).items())


def test_a_hint_that_does_not_fit_is_dropped_for_the_anchor(student):
    _, [metrics] = student.teach(0.0, [HINT], context=40)
    assert (metrics["grad_norm"], metrics["teacher/hinted"]) == (0, 0)


def test_a_hint_joins_the_last_user_message():
    messages = [user("a"), assistant("b"), user("c"), {"role": "tool", "content": "d"}]
    hinted = with_hint(messages, HINT)
    assert [old == new for old, new in zip(messages, hinted, strict=True)] == [
        True,
        True,
        False,
        True,
    ]
    assert hinted[2]["content"].startswith("c\n\n")


def test_an_adapters_drift_is_that_of_its_merged_weights(student):
    params, _ = student.teach(1.0, steps=2, teacher_weight=0.0)
    merged = dict(student.base)
    for name in (name for name in params if ".lora_A." in name):
        change = 2 * params[name] @ params[name.replace("lora_A", "lora_B")]
        merged[name.replace(".lora_A", "")] += change
    policy = student.model.policy
    expected = relative_change(policy.without_adapter(), student.base, merged)
    assert (
        0
        < relative_change(policy, student.base, params)
        == pytest.approx(float(expected), rel=1e-3)
    )


def test_a_judge_model_that_would_not_be_used_is_refused():
    config = load_config("serve_openclaw", {"judge.model": "another"})
    with pytest.raises(UserError, match=r"judge\.model=another, serve it and set judge\.url"):
        OpenClaw.check(config)
