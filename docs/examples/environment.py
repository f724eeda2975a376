"""A multi-turn environment: a wrong answer gets a hint and another try, for half the reward.

reef-jax run --config=quickstart --workdir=runs/hints --config.env=environment.py:Hints
reef-jax run --config=gepa --workdir=runs/hints-gepa --config.env=environment.py:Hints
"""

import re

from reef_jax import Outcome


class Hints:
    def reset(self, task):
        self.answer, self.reward = float(task.answer), 1.0
        return task.question

    def step(self, reply):
        numbers = re.findall(r"-?\d+", reply)
        if not numbers:
            return Outcome("Answer with a number.", feedback="A reply held no number.")
        if float(numbers[-1]) == self.answer:
            return "", self.reward, True
        self.reward /= 2
        hint = "Too low." if float(numbers[-1]) < self.answer else "Too high."
        return Outcome(f"{hint} Try again.", feedback=f"{numbers[-1]} was wrong.")
