"""Stores the tensors of releases by content hash, and opens them only if the hash still holds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from reef_jax.core import hosts
from reef_jax.core.errors import UserError
from reef_jax.core.releases import BaseModel, ReleaseWeights
from reef_jax.core.text_files import remove_folder
from reef_jax.model.hub import find_model
from reef_jax.model.tensor_files import (
    NamedTensors,
    TensorFolder,
    hash_when_written,
    is_whole,
    write_tensors,
)


class ReleaseTensors(NamedTuple):
    model: TensorFolder
    adapter: TensorFolder | None


def store_tensors(root: Path, tensors: Callable[[], NamedTensors]) -> str:
    """Returns the content hash. Equal content is stored once."""
    folder = root / hash_when_written(tensors())
    if not hosts.on_leader(is_whole)(folder):
        hosts.on_each(lambda: folder.mkdir(parents=True, exist_ok=True))
        try:
            write_tensors(folder, tensors())
        except OSError:  # Most likely the disk is full.
            hosts.on_leader(remove_folder)(folder)
            raise
    return folder.name


def open_stored(root: Path, content_hash: str) -> TensorFolder:
    if not is_whole(root / content_hash):
        raise UserError(f"The tensors {root / content_hash} are gone; see release.keep.")
    return _verified(TensorFolder(root / content_hash), content_hash)


def open_base(base: BaseModel) -> TensorFolder:
    if not base.content_hash:
        raise UserError("This run's model is behind a URL, so its weights cannot be inspected.")
    return _verified(TensorFolder(find_model(base.name, base.revision).path), base.content_hash)


def open_release(root: Path, weights: ReleaseWeights) -> ReleaseTensors:
    stored = open_stored(root, weights.tensors_hash) if weights.tensors_hash else None
    if weights.lora:
        return ReleaseTensors(open_base(weights.base), stored)
    return ReleaseTensors(stored or open_base(weights.base), None)


def open_trained(root: Path, weights: ReleaseWeights) -> TensorFolder:
    """An adapter opens without its base model, which need not be on this machine."""
    if weights.tensors_hash:
        return open_stored(root, weights.tensors_hash)
    return open_base(weights.base)


def _verified(tensors: TensorFolder, content_hash: str) -> TensorFolder:
    if tensors.content_hash() != content_hash:
        raise UserError(
            f"The tensors in {tensors.folder} are not those that the release names (sha256 "
            f"{content_hash[:12]}). They were changed or damaged; restore them from a copy."
        )
    return tensors
