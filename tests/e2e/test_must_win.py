"""Problems so small that a correct critic, TTT-Discover, SDPO and ACE must win at them."""

import re

import numpy as np
import pytest

import reef_jax
from support import searches, tiny
from support.served import completion

pytestmark = [pytest.mark.must_win, pytest.mark.parametrize("seed", range(3))]
THREES = """
STATEMENT, SEED = "Write.", "a"
def read(reply): return reply
def verify(text): return text.count("3")
"""


S_WORDS = """
import re
STATEMENT, SEED = "List different words that start with the letter s.", "sun"
def read(reply): return sorted(set(re.findall(r"\\bs[a-z]+", reply.lower())))
def verify(words): return len(words)
"""


def explained_at_the_end(config, workdir, steps):
    reef_jax.run(config, workdir)
    return np.mean(
        [line["critic/explained_variance"] for line in tiny.metrics_of(workdir)[-steps:]]
    )


def test_the_critic_explains_a_reward_that_the_prompt_decides_and_not_a_random_one(tmp_path, seed):
    folder, tasks = tiny.write_toy(tmp_path / "toy", seed)
    rows = [{"question": task.question, "answer": task.answer} for task in tasks]

    def by_prompt(task, text):
        return float(task.question[0] < "f")

    def explained(name, reward):
        own = {"data.train": rows, "data.train_size": 0, "reward": reward, "seed": seed}
        own |= {"steps": 200, "sao.critic_warmup": 200, "sao.critic_learning_rate": 3e-3}
        own |= {"model.lora_rank": 0, "rollout.prompts": 16, "sampling.max_new_tokens": 4}
        own |= {"server.slots": 16, "server.context": 32, "checkpoint.every": 0}
        return explained_at_the_end(tiny.recipe_config("sao", folder, own), tmp_path / name, 10)

    real, control = explained("real", by_prompt), explained("control", "random")
    print(f"Seed {seed}: the critic explains {real:.3f}, and {control:.3f} of random rewards")
    assert real > 0.9 and control < 0.1


def test_training_finds_what_the_same_search_cannot_find_frozen(tmp_path, seed):
    folder, _ = tiny.write_toy(tmp_path / "toy", seed)
    (tmp_path / "threes.py").write_text(THREES)

    def best(rate):
        own = {"discover.problem": tmp_path / "threes.py", "seed": seed, "steps": 24}
        own |= {"model.lora_rank": 0, "rollout.group_size": 8, "checkpoint.every": 0}
        own |= {"sampling.min_new_tokens": 12, "sampling.max_new_tokens": 12}
        config = tiny.recipe_config("ttt_discover", folder, own | {"optimizer.learning_rate": rate})
        return reef_jax.run(config, tmp_path / str(rate))["best_score"]

    trained, frozen = best(3e-3), best(0)
    print(f"Seed {seed}: the best of 12 is {trained:g} with training, and {frozen:g} without")
    assert trained >= frozen + 3


def test_a_pretrained_critic_explains_such_a_reward_at_the_shipped_rate(tmp_path, seed):
    def is_about_more(task, text):
        return float("more" in task.question)

    own = {"reward": is_about_more, "seed": seed, "sao.critic_warmup": 16, "data.eval_size": 0}
    config = reef_jax.load_config("sao", own | {"sampling.max_new_tokens": 4})
    explained = explained_at_the_end(config, tmp_path, 4)
    print(f"Seed {seed}: SmolLM2's critic explains {explained:.3f} in the last 4 of 16 steps")
    assert explained > 0.5


def test_a_pretrained_model_finds_more_with_training_than_frozen(tmp_path, seed):
    (tmp_path / "words.py").write_text(S_WORDS)

    def best(rate):
        own = {"discover.problem": tmp_path / "words.py", "seed": seed, "steps": 12}
        own |= {"data.system_prompt": "", "sampling.max_new_tokens": 24, "checkpoint.every": 0}
        config = reef_jax.load_config("ttt_discover", own | {"optimizer.learning_rate": rate})
        return reef_jax.run(config, tmp_path / str(rate))["best_score"]

    trained, frozen = best(3e-4), best(0)
    print(f"Seed {seed}: SmolLM2 lists {trained:g} words with training, and {frozen:g} without")
    assert trained > frozen


def test_sdpo_learns_from_right_peers_and_not_from_peers_taken_at_random(tmp_path, seed):
    """The model is first taught to copy a reply that it is shown, and otherwise to guess."""
    folder, tasks = tiny.write_toy(tmp_path / "toy", seed)
    guesses = [(task.question, digit) for task in tasks for digit in "1234"]
    copies = [(f"{word}s{digit}", digit) for word, digit in guesses]
    rows = [{"prompt": prompt, "completion": digit} for prompt, digit in guesses + copies]
    shared = {"seed": seed, "model.lora_rank": 0, "data.train_size": 0, "checkpoint.every": 0}
    own = {"data.train": rows, "reward": "", "steps": 150, "rollout.prompts": 32}
    own["optimizer.learning_rate"] = 3e-3
    reef_jax.run(tiny.recipe_config("sft", folder, shared | own), tmp_path / "copier")

    def accuracy(name, changes):
        own = {"data.train": [{"question": t.question, "answer": t.answer} for t in tasks]}
        own |= {"reward": "math", "data.eval_size": 40, "steps": 60, "rollout.prompts": 8}
        own |= {"teacher.prompt": "{question}s{reply}", "teacher.top_k": 8, "teacher.follow": 0.0}
        own |= {"optimizer.learning_rate": 3e-3, "rollout.group_size": 8}
        config = tiny.recipe_config("sdpo", tmp_path / "copier", shared | own | changes)
        return reef_jax.run(config, tmp_path / name)["eval_after"]

    frozen = accuracy("frozen", {})
    # Nothing trains a following teacher to go on copying, so it is not bound to win outright.
    following = accuracy("following", {"teacher.follow": 0.05})
    control = accuracy("control", {"rollout.shuffle_rewards": True})
    print(
        f"Seed {seed}: SDPO reaches {frozen:.2f} with a frozen teacher, {following:.2f} with one "
        f"that follows, and {control:.2f} with shuffled rewards"
    )
    assert frozen > 0.9
    assert control < 0.6 < following


def follows_its_playbook(body):
    """Right on task n if it has a bullet about n mod 5, and none of them says to guess."""
    number = searches.number_of(body)
    advice = re.findall(rf"Kind {number % 5}: (\w+)", searches.system_of(body))
    is_right = bool(advice) and "guess" not in advice
    return completion(f"The answer is {number if is_right else 0}.")


def reflects_on_what_it_is_shown(body):
    """Knows the cure for a kind of task only from an episode's feedback."""
    asked = searches.prompt_of(body)
    if "Propose at most" in asked:
        return searches.form(bullets=re.findall(r"Lesson: (Kind \d: [\w ]+)", asked))
    kind = int(re.search(r"Task: Task (\d+)", asked)[1]) % 5
    cure = re.search(r"Feedback: .*Try to ([\w ]+)", asked)
    misled = re.findall(rf"\[(\d+)\] \(.*\) Kind {kind}: guess", asked)
    lesson = f"Lesson: Kind {kind}: {cure[1]}." if cure else "Nothing."
    return searches.form(lesson=lesson, harmful=misled if cure else [])


def test_ace_collects_cures_from_feedback_and_drops_a_harmful_bullet(lab, seed):
    cures = ("count on fingers", "draw a picture", "work backwards", "make a table", "say it aloud")

    def with_feedback(task, text):
        is_right = task.answer in text
        return float(is_right), "" if is_right else f"Try to {cures[int(task.answer) % 5]}."

    def without_feedback(task, text):
        return float(task.answer in text)

    def accuracy(reward):
        lab.workdir = lab.root / reward.__name__
        own = {"reward": reward, "seed": seed, "steps": 10, "data.eval_size": 10}
        own["search.select_size"] = 1
        return lab.run("ace", reflects_on_what_it_is_shown, own)["eval_after"]

    lab.policy.answer = follows_its_playbook
    lab.seed({"rules.md": "- [1] (helped 0, harmed 0) Kind 0: guess"})
    real = accuracy(with_feedback)
    playbook = lab.tree()["rules.md"]
    control = accuracy(without_feedback)
    print(f"Seed {seed}: ACE reaches {real:.1f} with feedback, and {control:.1f} without")
    assert (real, control) == (1, 0), playbook
    assert "guess" not in playbook
