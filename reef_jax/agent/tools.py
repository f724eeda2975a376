"""What a tool is, and how a call is checked. A model's mistake comes back to it as the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import suggestion
from reef_jax.core.reply_format import arguments_of

PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
LONGEST_RESULT, KEPT_ENDING = 20_000, 2_000


class ToolError(Exception):
    """The model's own doing. Any other exception is a fault of the infrastructure."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, str | None]  # JSON types; None takes any.
    required: Sequence[str]
    function: Callable[..., str]

    def schema(self) -> Json:
        typed = {name: {"type": kind} if kind else {} for name, kind in self.parameters.items()}
        parameters = {"type": "object", "properties": typed, "required": list(self.required)}
        described = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": described}

    def check(self, arguments: Any) -> None:
        if not isinstance(arguments, dict):
            raise ToolError("The arguments must be a JSON object.")
        if missing := [name for name in self.required if name not in arguments]:
            raise ToolError(f"{self.name} needs the argument {missing[0]}.")
        for name, value in arguments.items():
            if name not in self.parameters:
                raise ToolError(f"{self.name} takes {', '.join(self.parameters)}, but not {name}.")
            if (kind := self.parameters[name]) and type(value) not in PYTHON_TYPES[kind]:
                raise ToolError(f"{name} must be of type {kind}.")


def run_call(tools: Mapping[str, Tool], call: Json) -> str:
    name, arguments = call["function"]["name"], arguments_of(call)
    try:
        if name not in tools:
            raise ToolError(f"There is no tool {name}.{suggestion(name, tools)}")
        tools[name].check(arguments)
        result = tools[name].function(**arguments)
    except ToolError as error:
        result = f"Error: {error}"
    return _clipped(result).encode(errors="replace").decode()


def _clipped(text: str) -> str:
    if len(text) <= LONGEST_RESULT:
        return text
    start = LONGEST_RESULT - KEPT_ENDING
    return (
        f"{text[:start]}\n[{len(text) - LONGEST_RESULT} characters left out]\n{text[-KEPT_ENDING:]}"
    )
