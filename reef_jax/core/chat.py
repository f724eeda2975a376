"""Turns messages into token ids, and sampled ids into text, with a model's own tokenizer."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from reef_jax.core.errors import UserError
from reef_jax.core.records import Message

REASONING_START, REASONING_END = "<think>", "</think>"
# Unicode reserves these two noncharacters for a program's internal use.
ESCAPE, ESCAPED = "\ufdd0{}\ufdd1", re.compile("\ufdd0(\\d+)\ufdd1")


def import_transformers() -> Any:
    """Imports it late, since that takes seconds, and without its notice that PyTorch is absent."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


class Chat:
    """A model folder's tokenizer, chat template and end tokens."""

    def __init__(self, folder: Path, *, thinking: str = "auto") -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json. Save the tokenizer beside the model.")
        try:
            self._tokenizer = import_transformers().AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises a bare Exception.
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self._options = {} if thinking == "auto" else {"enable_thinking": thinking == "on"}
        added = self._tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, [*special, ESCAPE[0]])))
        self.vocabulary: int = len(self._tokenizer)
        self.end_ids = _end_ids(folder, self._tokenizer.eos_token_id)

    def encode(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """The prompt for the assistant's next turn. Special-token text in a message stays text."""
        literals: list[str] = []

        def escape(match: re.Match[str]) -> str:
            literals.append(match.group())
            return ESCAPE.format(len(literals) - 1)

        text = self._render(
            [{**turn, "content": self._special.sub(escape, turn["content"])} for turn in messages]
        )
        ids: list[int] = []
        for index, piece in enumerate(ESCAPED.split(text)):
            is_literal = index % 2 == 1
            ids += self._tokenizer.encode(
                literals[int(piece)] if is_literal else piece,
                # A template writes its own start token.
                add_special_tokens=index == 0 and not self._tokenizer.chat_template,
                split_special_tokens=is_literal,
                verbose=False,
            )
        return tuple(ids)

    def _render(self, messages: Sequence[Message]) -> str:
        if not self._tokenizer.chat_template:
            return "\n\n".join(turn["content"] for turn in messages) + "\n"
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._options
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refused the messages: {error}") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=True)

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the template leaves the reply inside a reasoning block."""
        return self._tokenizer.decode(list(prompt_ids[-16:])).rstrip().endswith(REASONING_START)


def _end_ids(folder: Path, tokenizer_end: int | None) -> tuple[int, ...]:
    """Chat models often list several end tokens, and in more than one file."""
    ids = {tokenizer_end}
    for path in (folder / "generation_config.json", folder / "config.json"):
        try:
            listed = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}.") from error
        if listed is not None:
            ids.update(listed if isinstance(listed, list) else [listed])
            break
    return tuple(sorted(token for token in ids if token is not None))
