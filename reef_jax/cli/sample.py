"""`reef-jax sample`."""

import argparse
import json
from typing import Any

from reef_jax.cli.arguments import Commands, add_command, add_config, add_release, chosen_release
from reef_jax.core.config import load_config, with_overrides
from reef_jax.core.errors import UserError
from reef_jax.core.records import Message, Request
from reef_jax.core.seeds import Stream
from reef_jax.core.text_files import read_json_objects
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.prompts import conversation

SAMPLING_FLAGS = ("temperature", "max_new_tokens", "min_new_tokens", "top_k", "top_p")
PRINTED = ("token_ids", "logprobs", "text", "finish_reason")
ROLES = ("system", "user", "assistant", "tool")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sample", sample)
    parser.add_argument("prompt", nargs="?", help="one user message")
    parser.add_argument("--prompts", metavar="F", help='one {"messages": [...]} a line; - is stdin')
    parser.add_argument("--model", metavar="M", help="a hub id or a folder")
    for name in (*SAMPLING_FLAGS, "seed"):
        parser.add_argument(f"--{name}", metavar="N")
    parser.add_argument("--stop", metavar="TEXT", action="append", help="may be repeated")
    add_config(parser)
    add_release(parser)


def sample(options: argparse.Namespace) -> None:
    """Sample a reply to each prompt, and print its tokens, log-probs and text as a JSON line."""
    if (options.prompt is None) == (options.prompts is None):
        raise UserError("Give one prompt as an argument, or a file as --prompts.")
    if options.model and options.workdir:
        raise UserError("Give --model or --workdir, not both: a release names its own model.")
    release, config = chosen_release(options), _config(options)
    if options.prompts is None:
        chats = [("The prompt", conversation(options.prompt, config.data.system_prompt))]
    else:
        rows = read_json_objects(options.prompts)
        chats = [(origin, _messages(origin, row)) for origin, row in rows]
    if not chats:
        raise UserError(f"{options.prompts} holds no prompts.")
    from reef_jax.assembly import models
    from reef_jax.weight_loop.rollouts import sampling_settings

    model, weights = models.open_for_sampling(config, options.workdir, release)
    settings, requests = sampling_settings(config.sampling), []
    for line, (origin, messages) in enumerate(chats):
        try:
            ids = model.chat.encode(messages)
            model.sampler.check_fit(ids, settings.max_new_tokens)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from error
        requests.append(Request(ids, settings, (config.seed, Stream.SAMPLE_COMMAND, line)))
    for request, reply in zip(requests, model.sampler.generate(weights, requests), strict=True):
        printed = {name: getattr(reply, name) for name in PRINTED}
        print(json.dumps({"prompt_ids": request.prompt_ids, **printed}))


def _config(options: argparse.Namespace) -> Any:
    flags = {f"sampling.{name}": getattr(options, name) for name in (*SAMPLING_FLAGS, "stop")}
    flags |= {"seed": options.seed, "model.name": options.model}
    overrides = options.overrides | {k: value for k, value in flags.items() if value is not None}
    if options.workdir and not options.config:
        return with_overrides(RunDirectory.existing(options.workdir).config(), overrides)
    return load_config(options.config or "base", overrides)


def _messages(origin: str, row: dict[str, Any]) -> list[Message]:
    messages = next(
        (value for key, value in row.items() if key.strip().lower() == "messages"), None
    )
    if not isinstance(messages, list) or not messages:
        raise UserError(f'{origin}: expected {{"messages": [{{"role": ..., "content": ...}}]}}.')
    return [_message(origin, message) for message in messages]


def _message(origin: str, message: Any) -> Message:
    match message:
        case {"role": str(role), "content": str()} if role in ROLES:
            return message
        case {"content": [*parts]} if all(isinstance(p, dict) and "text" in p for p in parts):
            return _message(origin, {**message, "content": "".join(str(p["text"]) for p in parts)})
    raise UserError(
        f"{origin}: a message needs a role ({', '.join(ROLES)}) and text as its content, but one "
        f"is {message!r:.80}."
    )
