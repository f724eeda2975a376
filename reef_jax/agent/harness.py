"""Reads a harness tree, and refuses the whole of one that breaks a rule.

A tree may have been written by a model, so nothing in it can name an endpoint or hold a key.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic

from reef_jax.agent.extensions import Extension, find_run, read_extension
from reef_jax.agent.skills import Skill, read_skill
from reef_jax.core.errors import CredentialError, UserError
from reef_jax.store.trees import read_folder

PART = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
KINDS = {
    "rules": r"rules\.md",
    "skill": rf"skills/{PART}/SKILL\.md",
    "skill file": rf"skills/{PART}(/\w[\w .,()+@-]{{0,127}}(?<! )){{1,8}}",
    "command": rf"commands/{PART}\.md",
    "config": rf"config/{PART}\.json",
    "code": r"extensions/[A-Za-z][A-Za-z0-9_]{0,63}\.py",
    "loop": r"loop\.py",
}
# What people keep beside a harness. Any other stray path may be a misspelt one, and is refused.
CLUTTER = re.compile(
    r"(.*/)?((readme|licen[cs]e|notice|changelog|contributing)(\.\w+)?|__init__\.py"
    r"|requirements\.txt|[^/]*\.(bak|backup|old|orig|rej|swp|tmp))",
    re.IGNORECASE,
)
CODE_KINDS = ("code", "loop")
LAYOUT = (
    "rules.md, skills/NAME/SKILL.md, commands/NAME.md, config/NAME.json, extensions/NAME.py or "
    "loop.py"
)
KEY_SHAPES = re.compile(
    r"\b(sk-[\w-]{20,}|hf_\w{30,}|gh[pousr]_\w{30,}|AKIA[0-9A-Z]{16}|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
)
SECRET_FIELD = re.compile(r"(api.?key|token|secret|password|secret.?key)$", re.IGNORECASE)
BINDING_FIELD = re.compile(r"(provider|endpoint|proxy|model|base.?url|api.?base)s?$", re.IGNORECASE)
AGENT_CONFIG = "config/agent.json"


class Preferences(pydantic.BaseModel):
    """`config/agent.json`. It can narrow what the run's config allows, and never widen it."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    max_steps: pydantic.PositiveInt | None = None
    max_tokens: pydantic.PositiveInt | None = None
    temperature: float | None = pydantic.Field(default=None, ge=0, le=100)
    tools: list[str] | None = None


@dataclass(frozen=True)
class Harness:
    files: Mapping[str, str] = field(default_factory=dict)
    skills: Mapping[str, Skill] = field(default_factory=dict)
    extensions: tuple[Extension, ...] = ()
    preferences: Preferences = field(default_factory=Preferences)

    @property
    def rules(self) -> str:
        return self.files.get("rules.md", "").strip()

    @property
    def loop(self) -> str | None:
        return self.files.get("loop.py")

    def expand(self, prompt: str) -> str:
        """`/NAME text` becomes commands/NAME.md, with the text for $ARGUMENTS or else after it."""
        name, text = [*prompt.split(maxsplit=1), "", ""][:2]
        template = self.files.get(f"commands/{name[1:]}.md") if name.startswith("/") else None
        if template is None:
            return prompt
        marked = template if "$ARGUMENTS" in template else f"{template.rstrip()}\n\n$ARGUMENTS"
        return marked.replace("$ARGUMENTS", text).strip()


def kind_of(path: str) -> str:
    for kind, pattern in KINDS.items():
        if re.fullmatch(pattern, path):
            return kind
    raise UserError(f"{path!r:.200} has no place in a harness, which holds {LAYOUT}.")


def load_harness(folder: str) -> Harness:
    """An empty name gives an empty harness."""

    def is_clutter(path: str) -> bool:
        has_place = any(re.fullmatch(pattern, path) for pattern in KINDS.values())
        return not has_place and bool(CLUTTER.fullmatch(path))

    texts = read_folder(folder) if folder else {}
    return read_harness({path: text for path, text in texts.items() if not is_clutter(path)})


def normal_text(text: str) -> str:
    """Without a byte-order mark, Windows line ends, or what UTF-8 cannot hold."""
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff")).encode(errors="replace").decode()


def read_harness(texts: Mapping[str, str]) -> Harness:
    files = {path: normal_text(text) for path, text in texts.items()}
    kinds = {path: kind_of(path) for path in sorted(files)}
    _check_no_clash(list(kinds))
    for path, kind in kinds.items():
        if kind != "skill file" and not files[path].strip():
            raise UserError(f"{path} is empty. Write something in it, or delete it.")
        if found := KEY_SHAPES.search(files[path]):
            line = files[path].count("\n", 0, found.start()) + 1
            raise CredentialError(
                f"{path}, line {line}: this looks like a key, which a harness may not hold."
            )
        if kind == "skill file" and (main := f"skills/{path.split('/')[1]}/SKILL.md") not in files:
            raise UserError(f"{path} belongs to no skill: there is no {main}.")

    def of(kind: str) -> list[tuple[str, str]]:
        return [(path, files[path]) for path in kinds if kinds[path] == kind]

    skills = [read_skill(*file) for file in of("skill")]
    configs = {path: _read_config(path, text) for path, text in of("config")}
    try:
        preferences = Preferences.model_validate(configs.get(AGENT_CONFIG, {}))
    except pydantic.ValidationError as error:
        problem, known = error.errors()[0], ", ".join(Preferences.model_fields)
        raise UserError(
            f"{AGENT_CONFIG}: {problem['loc'][0]}: {problem['msg']}. Its keys are {known}."
        ) from error
    for file in of("loop"):
        find_run(*file)
    extensions = tuple(read_extension(*file) for file in of("code"))
    return Harness(files, {skill.name: skill for skill in skills}, extensions, preferences)


def _check_no_clash(paths: list[str]) -> None:
    """On some file systems letter case does not count, and on none is a file also a folder."""
    seen: dict[str, tuple[str, bool]] = {}
    for path in paths:
        parts = path.split("/")
        for depth in range(1, len(parts) + 1):
            entry = "/".join(parts[:depth]), depth == len(parts)
            if seen.setdefault(entry[0].lower(), entry) != entry:
                raise UserError(f"{path} clashes with {seen[entry[0].lower()][0]}.")


def _read_config(path: str, text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
        fields = list(_fields(config))
    except (RecursionError, ValueError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "it cannot be read")
        raise UserError(f"{path}, line {line}: {cause}.") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold a JSON object.")
    for name, value in fields:
        if value and SECRET_FIELD.search(name):
            raise CredentialError(
                f"{path}: {name} holds a credential. Use the environment for that."
            )
        if BINDING_FIELD.search(name):
            raise UserError(f"{path}: {name} is for the run's config to set, not for a harness.")
    return config


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _fields(item)
