"""The types of the fields that we read in a hosted model's reply, whole or streamed."""

import json
from typing import Any, TypeVar

import pydantic

from reef_jax.core.endpoint import Json


class WrongTypeError(ValueError):
    """A field of a reply is not of its type. The message names the field."""


class Fields(pydantic.BaseModel):
    """An object of a reply. Null means absent, and unknown fields are kept."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Function(Fields):
    """The name and the arguments of a call, or the next piece of them."""

    name: str = ""
    arguments: str = ""

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        """Some servers send the arguments as an object."""
        return json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else given


class Call(Fields):
    """A tool call, or the next piece of one."""

    index: int | None = None
    id: str = ""
    function: Function = Function()

    def as_json(self) -> Json:
        """The call in OpenAI's shape, with any fields that its provider wants to have back."""
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": "function", "function": function} | (self.model_extra or {})


class Said(Fields):
    """The assistant's message, or the next piece of it."""

    content: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # The name that vLLM and OpenRouter give it.
    tool_calls: list[Call] = []


class TokenLogprob(Fields):
    """The log-prob of one token, and those of the likeliest in its place."""

    token: str = ""
    logprob: float = 0.0
    top_logprobs: list["TokenLogprob"] = []


class Logprobs(Fields):
    """The log-probs of a chat's reply."""

    content: list[TokenLogprob] = []


class Choice(Fields):
    """One choice of a completion or of a chunk."""

    message: Said = Said()
    delta: Said = Said()
    text: str = ""
    finish_reason: str = ""
    logprobs: Logprobs = Logprobs()


class Usage(Fields):
    """The tokens that a call cost."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


F = TypeVar("F", bound=Fields)


def checked_choice(given: Any) -> Choice:
    return _checked(Choice, given, "choices.0")


def checked_usage(given: Any) -> Usage:
    return _checked(Usage, given, "usage")


def _checked(model: type[F], given: Any, place: str) -> F:
    try:
        return model.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = ".".join([place, *map(str, problem["loc"])])
        raise WrongTypeError(f"{field:.200}: {problem['msg']}.") from error
