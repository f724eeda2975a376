"""Reads a `SKILL.md` in the Agent Skills format: YAML between two `---` lines, then Markdown."""

import re
from dataclasses import dataclass

import yaml

from reef_jax.core.errors import UserError

NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
FRONT_MATTER = re.compile(r"(\s*)---[ \t]*\n(.*?)^---[ \t]*$\n?(.*)", re.DOTALL | re.MULTILINE)
LONGEST_NAME, LONGEST_DESCRIPTION = 64, 1024


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str


def skill_path(name: str) -> str:
    return f"skills/{name}/SKILL.md"


def slug(name: str) -> str:
    """Any text as a skill's name, which can lead nowhere but to a skill's folder."""
    return "-".join(re.findall("[a-z0-9]+", name.lower()))[:LONGEST_NAME].rstrip("-")


def write_skill(skill: Skill, earlier: str = "") -> str:
    """Keeps the other keys of the `earlier` file, and its body's very bytes if that is the same."""
    parts = FRONT_MATTER.fullmatch(earlier)
    kept = yaml.load(parts[2], yaml.BaseLoader) if parts else {}
    fields = {"name": skill.name, "description": skill.description}
    fields |= {key: value for key, value in kept.items() if key.lower() not in fields}
    body = parts[3] if parts and parts[3].strip() == skill.body else f"\n{skill.body}\n"
    front = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=10**6)
    return f"---\n{front}---\n{body}"


def read_skill(path: str, text: str) -> Skill:
    """`path` is skills/NAME/SKILL.md. Keys other than the name and the description are ignored."""
    if not (parts := FRONT_MATTER.fullmatch(text)):
        raise UserError(f"{path}, line 1: a skill opens with YAML between two lines of ---.")
    first_line = parts[1].count("\n") + 2
    try:
        # This loader makes only text, so a skill called `no` or `007` keeps its name.
        fields = yaml.load(parts[2], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "bad YAML")
        raise UserError(
            f"{path}, line {first_line + (mark.line if mark else 0)}: {problem}. Put a value that "
            "holds a colon in quotes."
        ) from error
    fields = {str(k).lower(): v for k, v in fields.items()} if isinstance(fields, dict) else {}

    def refusal(key: str, rule: str) -> UserError:
        lines = (at for at, line in enumerate(parts[2].split("\n")) if line.lower().startswith(key))
        return UserError(f"{path}, line {first_line + next(lines, 0)}: `{key}` must be {rule}.")

    name, description, folder = fields.get("name"), fields.get("description"), path.split("/")[1]
    if name != folder or not NAME.fullmatch(folder) or len(folder) > LONGEST_NAME:
        rule = f"its folder's name, of up to {LONGEST_NAME} lower-case letters, digits and hyphens"
        raise refusal("name", rule)
    if not (isinstance(description, str) and 0 < len(description.strip()) <= LONGEST_DESCRIPTION):
        raise refusal("description", f"text of 1 to {LONGEST_DESCRIPTION} characters")
    return Skill(folder, " ".join(description.split()), parts[3].strip())
