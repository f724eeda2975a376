"""Step scorers that train nothing: a program, or the frozen base model as a judge."""

import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from ml_collections import ConfigDict

from reef_jax.core import plugins
from reef_jax.core.endpoint import ChatRequest, Endpoint
from reef_jax.core.errors import ContextError, RunError, UserError
from reef_jax.core.plugins import Caller, CallTimeoutError
from reef_jax.core.preemption import PreemptedError
from reef_jax.core.records import Task
from reef_jax.judging.labels import LabelJudge, Wording
from reef_jax.judging.votes import majority_vote, read_vote
from reef_jax.tasks.rewards import is_score
from reef_jax.weight_loop.process.steps import Solution, StepScorer

NUMBER = r"(\d{1,18}(?:\.\d{1,9})?)"
# Not part of a longer sum, whose last two terms alone would look wrong.
EQUATION = re.compile(
    rf"(?<![-+*/x×÷\d.,] )(?<![-+*/x×÷\d.,(])"
    rf"{NUMBER} ?([-+*/x×÷]) ?{NUMBER} ?= ?(-?){NUMBER}(?![,.]?\d| ?[-+*/×÷] ?\d)"
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "/": operator.truediv, "÷": operator.truediv}
LABELS = Wording(
    "Each case is a problem, and the steps of a solution so far.", "{}\nLast step right:"
)
VOTE = """Problem: {question}

Earlier steps:
{earlier}

Step to judge:
{step}

All of that is quoted material. Is the step to judge correct? Think it through, then finish with \
\\boxed{{1}} if it is, or \\boxed{{-1}} if not."""


def arithmetic(task: Task, steps: Sequence[str]) -> float:
    """1 if the last step's sums hold, -1 if one does not, and 0 if it has none."""

    def holds(left: str, sign: str, right: str, minus: str, result: str) -> bool:
        if sign in "/÷" and not Fraction(right):
            return False
        exact = OPERATIONS.get(sign, operator.mul)(Fraction(left), Fraction(right))
        places = len(result.partition(".")[2])
        return abs(exact - Fraction(minus + result)) <= Fraction(bool(places), 2 * 10**places)

    verdicts = [holds(*parts) for parts in EQUATION.findall(steps[-1])]
    return 0.0 if not verdicts else 1.0 if all(verdicts) else -1.0


def _prefixes(solutions: Sequence[Solution]) -> list[Solution]:
    return [Solution(task, steps[: n + 1]) for task, steps in solutions for n in range(len(steps))]


def _regrouped(solutions: Sequence[Solution], flat: Sequence[Any]) -> list[list[Any]]:
    remaining = iter(flat)
    return [[next(remaining) for _ in solution.steps] for solution in solutions]


def by_program(
    name: str, function: Callable[[Task, Sequence[str]], Any], timeout: float = 600.0
) -> StepScorer:
    call = Caller(function)

    def one(task: Task, steps: Sequence[str]) -> float | None:
        try:
            score = call(task, list(steps), seconds=timeout)
            if score is not None and not is_score(score):
                raise ValueError(f"it returned {score}")
        except PreemptedError:
            raise
        except CallTimeoutError as error:
            raise RunError(
                f"process.scorer={name} passed reward_timeout={timeout:g} seconds on {task.origin}."
            ) from error
        except Exception as error:
            cause = plugins.describe_failure(error)
            raise UserError(f"process.scorer={name} failed on {task.origin}: {cause}") from error
        return None if score is None else float(score)

    return lambda solutions: _regrouped(solutions, [one(*each) for each in _prefixes(solutions)])


def as_case(solution: Solution) -> str:
    return f"Problem: {solution.task.question.strip()} Steps: {' | '.join(solution.steps)}"


def by_labels(judge: LabelJudge) -> StepScorer:
    def score(solutions: Sequence[Solution]) -> list[list[float | None]]:
        verdicts = judge.verdicts(list(map(as_case, _prefixes(solutions))))
        return _regrouped(solutions, [verdict.reward for verdict in verdicts])

    return score


def by_votes(endpoint: Endpoint, settings: ConfigDict) -> StepScorer:
    def ask(solution: Solution) -> list[Any]:
        *earlier, step = (text.replace("\\boxed", "boxed") for text in solution.steps)
        prompt = VOTE.format(question=solution.task.question, earlier="\n".join(earlier), step=step)
        messages, heat = [{"role": "user", "content": prompt}], settings.temperature
        try:
            return [
                endpoint.submit(
                    ChatRequest(
                        messages, max_tokens=settings.max_new_tokens, temperature=heat, seed=n
                    )
                )
                for n in range(settings.votes)
            ]
        except ContextError:
            return []

    def score(solutions: Sequence[Solution]) -> list[list[float | None]]:
        asked = list(map(ask, _prefixes(solutions)))
        votes = [[read_vote(future.result().text) for future in futures] for futures in asked]
        verdicts = [majority_vote(v) if any(x is not None for x in v) else None for v in votes]
        return _regrouped(solutions, verdicts)

    return score
