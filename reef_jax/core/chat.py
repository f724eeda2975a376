"""Turns messages into token ids, and sampled ids into text, with a model's own tokenizer."""

import copy
import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.records import Message
from reef_jax.core.tool_format import arguments_of, as_plain_chat

REASONING_START, REASONING_END = "<think>", "</think>"
# Unicode reserves these two noncharacters for a program's internal use.
ESCAPE, ESCAPED = "\ufdd0{}\ufdd1", re.compile("\ufdd0(\\d+)\ufdd1")
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted({*range(0x100)} - {*PRINTABLE}))
}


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
        template = self._tokenizer.chat_template
        self._template: str = self._tokenizer.get_chat_template() if template else ""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved_options = {*parameters, "messages", *self._tokenizer.special_tokens_map}
        # Two encoders, since transformers flips a switch on one, which threads would race for.
        self._encoder = self._tokenizer.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._literal_encoder = copy.deepcopy(self._encoder)
        self._literal_encoder.encode_special_tokens = True
        self._is_byte_level = type(self._encoder.decoder).__name__ == "ByteLevel"
        self._longest_token = max(map(len, self._encoder.get_vocab()))
        self.vocabulary: int = len(self._tokenizer)
        self.end_ids = _end_ids(folder, self._tokenizer.eos_token_id)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json] = (),
        options: Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
    ) -> tuple[int, ...]:
        """The prompt for the assistant's next turn. Special-token text in the input stays text."""
        literals: list[str] = []

        def check_length(tokens: int, prefix: str = "") -> None:
            if max_tokens is not None and tokens > max_tokens:
                raise ContextError(
                    f"The prompt has {prefix}{tokens} tokens, and there is room for {max_tokens}."
                )

        def escape(match: re.Match[str]) -> str:
            literals.append(match.group())
            check_length(len(literals), "at least ")
            return ESCAPE.format(len(literals) - 1)

        def escaped(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(escape, value)
            if isinstance(value, Mapping):
                return {escaped(key): escaped(item) for key, item in value.items()}
            return list(map(escaped, value)) if isinstance(value, list | tuple) else value

        # Megabytes of text take many seconds to tokenize, and their size alone rules them out.
        visible = sum(len(turn["content"]) for turn in messages if turn["role"] != "assistant")
        check_length(visible // self._longest_token, "at least ")
        text = self._render(*escaped([*self._for_template(messages, tools), options or {}]))
        check_length(len(text) // self._longest_token, "at least ")
        ids: list[int] = []
        for index, piece in enumerate(ESCAPED.split(text)):
            if index % 2:
                ids += self.encode_plain(literals[int(piece)])
            else:
                # A template writes its own start token.
                add_start = index == 0 and not self._template
                ids += self._encoder.encode(piece, add_special_tokens=add_start).ids
            check_length(len(ids), "at least " * bool(literals))
        return tuple(ids)

    def _for_template(self, messages: Sequence[Message], tools: Sequence[Json]) -> list[Any]:
        if "tool_calls" not in self._template:
            return [as_plain_chat(messages, tools), ()]
        if "arguments is string" in self._template:  # It keeps the client's text, byte for byte.
            return [messages, tools]
        return [list(map(_with_parsed_arguments, messages)), tools]

    def _render(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        if not self._template:
            return "\n\n".join(turn["content"] for turn in messages) + "\n"
        # These would be read as arguments, and `chat_template` would run a client's own code.
        if taken := sorted(self._reserved_options & options.keys()):
            raise UserError(f"chat_template_kwargs may not set {', '.join(taken)}.")
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools or None,
                tokenize=False,
                add_generation_prompt=True,
                **self._options | options,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template refused the messages: {error}") from error

    def encode_text(self, text: str) -> tuple[int, ...]:
        """With no template, and no special token but the start token of a model that has one."""
        return tuple(self._literal_encoder.encode(text).ids)

    def encode_plain(self, text: str) -> list[int]:
        return self._literal_encoder.encode(text, add_special_tokens=False).ids

    def encode_reply(self, prompt_ids: Sequence[int], text: str, reasoning: str) -> tuple[int, ...]:
        """A whole reply to this prompt, for supervised training."""
        is_open = self.opens_reasoning(prompt_ids)
        if reasoning or is_open:
            opening = "" if is_open else f"{REASONING_START}\n"
            text = f"{opening}{reasoning}\n{REASONING_END}\n\n{text}"
        end = self._tokenizer.eos_token_id
        return (*self.encode_plain(text), *(self.end_ids[:1] if end is None else [end]))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._encoder.decode(list(token_ids), skip_special_tokens=True)

    def token_bytes(self, token_id: int) -> bytes:
        """A token may hold part of a character, so this is not always UTF-8."""
        piece = self._encoder.id_to_token(token_id) or ""
        if self._is_byte_level and all(letter in BYTE_OF for letter in piece):
            return bytes(BYTE_OF[letter] for letter in piece)
        if single_byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(single_byte[1])
        return piece.replace("\u2581", " ").encode()

    def opens_reasoning(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the template leaves the reply inside a reasoning block."""
        ending = self._encoder.decode(list(prompt_ids[-16:]), skip_special_tokens=False)
        return ending.rstrip().endswith(REASONING_START)


def _with_parsed_arguments(turn: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": arguments_of(call)}}
        for call in turn.get("tool_calls") or ()
    ]
    return {**turn, "tool_calls": calls} if calls else turn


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
