"""Finds a model's folder, on disk or on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reef_jax.core.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


class ModelFolder(NamedTuple):
    path: Path
    name: str  # The hub id, or the absolute path.
    revision: str | None


def find_model(
    name: str, revision: str | None = None, *, weights: bool = True, also: Sequence[str] = ()
) -> ModelFolder:
    """Without `weights` only the small files are fetched, so a refusal costs no long download."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return ModelFolder(path.resolve(), str(path.resolve()), None)
    if not HUB_ID.fullmatch(name):
        raise UserError(f"The model {name!r} is not a folder, nor a hub id such as owner/model.")
    import huggingface_hub

    patterns = [*SETTINGS_FILES, *WEIGHT_FILES * weights, *also]
    try:
        folder = Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # The hub's, the HTTP client's and the file system's types.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model {name} is not a folder here, and the Hugging Face hub did not supply it "
            f"({type(error).__name__}: {cause}). Check the name; a gated model needs HF_TOKEN."
        ) from error
    return ModelFolder(folder, name, folder.name)
