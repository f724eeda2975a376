"""A tool. Its signature and its docstring are what the model is told about it.

reef-jax agent "What is 391 divided by 17?" --config.agent.tools=tool.py:calculate
"""

import operator
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: Literal["+", "-", "*", "/"], right: float) -> str:
    """Does one step of arithmetic exactly."""
    return f"{OPERATIONS[operation](left, right):.12g}"
