import re

import pytest

from reef_jax import UserError, load_config
from reef_jax.tasks.generated import DIFFICULTIES, word_problems
from reef_jax.tasks.splits import load_splits


def splits(**data):
    return load_splits(load_config("base", {f"data.{k}": v for k, v in data.items()}).data)[:2]


def steps_of(question):
    first, *changes, _ = question.split(". ")
    words = {"more": "+", "times": "*", "piles": "/"}
    operators = [next((words[w] for w in words if w in change), "-") for change in changes]
    return [int(re.search(r"\d+", sentence)[0]) for sentence in (first, *changes)], operators


@pytest.mark.parametrize("name", DIFFICULTIES)
def test_generated_answers_follow_from_the_text(name):
    for task in word_problems(name, "train", 300):
        (total, *operands), operators = steps_of(task.question)
        for operator, n in zip(operators, operands, strict=True):
            total = {"+": total + n, "-": total - n, "*": total * n, "/": total / n}[operator]
        assert total == int(task.answer) > 0
        assert len(operators) == DIFFICULTIES[name].operations


@pytest.mark.parametrize("name", DIFFICULTIES)
def test_no_calculation_is_in_both_generated_splits_and_they_repeat(name):
    train, held_out = splits(train=name, eval_size=256)
    seen, unseen = (
        {str([sorted(part) for part in steps_of(task.question)]) for task in tasks}
        for tasks in (train, held_out)
    )
    assert (len(train), len({task.question for task in held_out})) == (4096, 256)
    assert not seen & unseen
    assert splits(train=name, train_size=5, eval_size=9) == (train[:5], held_out[:9])


def write(path, questions):
    path.write_text("question,answer\n" + "".join(f"{question},1\n" for question in questions))
    return str(path)


@pytest.mark.parametrize(("eval_size", "held"), [(0, 0), (3, 3), (128, 5)])
def test_a_lone_file_gives_up_at_most_half_of_its_questions(tmp_path, eval_size, held):
    path = write(tmp_path / "t.csv", [f"q{n % 10}" for n in range(20)])
    train, held_out = splits(train=path, eval_size=eval_size)
    assert (len(train), len(held_out)) == (20 - 2 * held, held)
    assert not set(train) & set(held_out)


def test_a_held_out_question_is_removed_from_training_whatever_its_case(tmp_path):
    train = write(tmp_path / "train.csv", ["One  plus one", "two"])
    held_out = write(tmp_path / "eval.csv", ["one plus one"])
    assert [task.question for task in splits(train=train, eval=held_out)[0]] == ["two"]
    with pytest.raises(UserError, match="eval_size=0"):
        splits(train=held_out, eval=train)
