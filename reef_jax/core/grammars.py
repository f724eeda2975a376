"""Constrained decoding: a request's JSON schema or forced call, as a grammar for llguidance."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance

from reef_jax.core.endpoint import ChatRequest, Json
from reef_jax.core.errors import UserError
from reef_jax.core.reply_format import (
    CALL_END,
    CALL_START,
    MISTRAL_CALLS,
    REASONING_END,
    REASONING_START,
)
from reef_jax.core.schema_limits import check_schemas

# Given free space, a model that is kept from its own words may write nothing else.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
KEPT_GRAMMARS = 8


@dataclass(frozen=True)
class Grammars:
    """Writes and compiles grammars for one tokenizer and chat template."""

    encoder: Any  # Of the `tokenizers` library.
    end_ids: Sequence[int]
    template: str  # It shows how the model writes a call.
    may_reason: bool

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(self.encoder.to_str(), eos_token=list(self.end_ids))

    @functools.cached_property
    def _compiled(self) -> Callable[[str], llguidance.LLMatcher]:
        """Gives a grammar's matcher at its start. The choices of a request share one compile."""

        @functools.lru_cache(maxsize=KEPT_GRAMMARS)
        def compiled(grammar: str) -> llguidance.LLMatcher:
            # Both calls release the GIL. Many a grammar fails only when it is asked for a mask.
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
            matcher.compute_bitmask()
            return matcher

        return compiled

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return self._compiled(grammar).deep_copy()

    def for_request(self, request: ChatRequest, prompt_ids: Sequence[int]) -> str:
        """Empty if the reply is free. Reasoning always is, and beside a schema so is calling."""
        if request.json_schema is None and not request.required_tools:
            return ""
        if request.prefill or request.min_tokens:
            raise UserError("A JSON schema or a forced call goes with no prefill or min_tokens.")
        required = set(request.required_tools)
        offered = (tool["function"] for tool in request.tools)
        functions = [each for each in offered if not required or each["name"] in required]
        check_schemas([request.json_schema or {}, *map(_parameters, functions)])
        options = list(map(self._call, functions))
        options += [] if required else [_json(request.json_schema or {}, is_lenient=False)]
        thought = "" if request.prompt is not None else self._thought(prompt_ids)
        grammar = "\n".join(
            [
                f"start: {thought} ({' | '.join(options)})",
                r"THOUGHT: /(.|\n)+/",
                r"SPACE: /\n{1,2}/",
                f"closed_thought[lazy]: THOUGHT? {json.dumps(REASONING_END)}",
            ]
        )
        if problem := self._compiled(grammar).get_error():
            cause = problem.strip().partition("\n")[0]
            raise UserError(f"The JSON schema cannot be enforced: {cause:.300}")
        return grammar

    def _thought(self, prompt_ids: Sequence[int]) -> str:
        ending = self.encoder.decode(list(prompt_ids[-16:]), skip_special_tokens=False).rstrip()
        end = self._marker(REASONING_END)
        rest = f"{f'THOUGHT? {end}' if end.startswith('<') else 'closed_thought'} SPACE?"
        if ending.endswith(REASONING_START):
            return rest
        is_free = self.may_reason and not ending.endswith(REASONING_END)
        return f"({self._marker(REASONING_START)} {rest})?" if is_free else ""

    def _call(self, function: Json) -> str:
        is_bare = not (CALL_START in self.template or MISTRAL_CALLS in self.template)  # Llama 3.
        name = json.dumps(function["name"], ensure_ascii=False)
        opening = f'{{"name": {name}, "{"parameters" if is_bare else "arguments"}": '
        arguments = _json(_parameters(function))
        call = f'{json.dumps(opening, ensure_ascii=False)} {arguments} "}}"'
        if is_bare:
            return call
        if MISTRAL_CALLS in self.template:
            return f'{self._marker(MISTRAL_CALLS)} "[" {call} "]"'
        return f"{self._marker(CALL_START)} SPACE? {call} SPACE? {self._marker(CALL_END)}"

    def _marker(self, text: str) -> str:
        """Text never matches a special token, so that is named by its id."""
        token = self.encoder.token_to_id(text)
        is_special = token is not None and self._tokenizer.is_special_token(token)
        return f"<[{token}]>" if is_special else json.dumps(text)


def _parameters(function: Json) -> Json:
    schema = function.get("parameters")
    return {**(schema if isinstance(schema, dict) else {}), "type": "object"}


def _json(schema: Json, *, is_lenient: bool = True) -> str:
    """Tools' schemas are full of keywords that no grammar can enforce, which are passed over."""
    options = SPACING | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
