"""Stores the tensors of releases by content hash, opens them if it holds, and exports them."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from reef_jax.checkpoints import nested_models, peft_adapter
from reef_jax.checkpoints.peft_adapter import HEAD
from reef_jax.core import hosts
from reef_jax.core.errors import UserError
from reef_jax.core.image_processing import reads_images
from reef_jax.core.releases import SCORE_HEAD, BaseModel, Lora, Release, ReleaseWeights
from reef_jax.core.text_files import remove_folder
from reef_jax.model.architecture import (
    exported_config,
    is_multimodal,
    read_architecture,
    text_model_name,
)
from reef_jax.model.tensor_files import (
    ModelFolder,
    NamedTensors,
    TensorFolder,
    copy_settings,
    find_model,
    folder_stamp,
    hash_when_written,
    is_whole,
    save_file,
    write_tensors,
)
from reef_jax.model.vision import is_of_tower
from reef_jax.store.heads import find_release
from reef_jax.store.run_directory import RunDirectory


class ReleaseTensors(NamedTuple):
    """A release's whole model, or its base and its adapter."""

    model: TensorFolder
    adapter: TensorFolder | None


def store_tensors(root: Path, tensors: Callable[[], NamedTensors]) -> str:
    """Stores tensors and returns their content hash. Equal content is stored once."""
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


def open_language_model(folder: Path) -> TensorFolder:
    return TensorFolder(folder, rename=text_model_name)


def open_with_tower(folder: Path) -> TensorFolder:
    """All that a model computes with: its language model, and any tower under its stored names."""
    return TensorFolder(folder, rename=_name_beside_tower)


def _name_beside_tower(stored: str) -> str | None:
    return stored if is_of_tower(stored) else text_model_name(stored)


def open_base(base: BaseModel) -> TensorFolder:
    if not base.content_hash:
        raise UserError("This run's model is behind a URL, so its weights cannot be inspected.")
    return _verified(open_with_tower(find_base(base.name, base.revision).path), base.content_hash)


def open_release(root: Path, weights: ReleaseWeights) -> ReleaseTensors:
    stored = open_stored(root, weights.tensors_hash) if weights.tensors_hash else None
    if weights.lora:
        return ReleaseTensors(open_base(weights.base), stored)
    if stored and weights.base.tower_parameters:
        open_base(weights.base)  # The tower is still read from there, so it must not have changed.
    return ReleaseTensors(stored or open_base(weights.base), None)


def open_trained(root: Path, weights: ReleaseWeights) -> TensorFolder:
    """Opens the tensors that were trained. An adapter's base need not be on this machine."""
    if weights.tensors_hash:
        return open_stored(root, weights.tensors_hash)
    return open_base(weights.base)


def find_base(name: str, revision: str | None = None, *, weights: bool = True) -> ModelFolder:
    """A model, or what an earlier stage made: a run's release, or an adapter with its base.

    Those two are merged into a cache, and `revision` pins them, so the cache can be made again.
    """
    path = Path(name).expanduser().resolve()
    is_run = bool(name) and (path / "releases").is_dir()
    if not (is_run or (name and (path / peft_adapter.CONFIG_FILE).is_file())):
        return find_model(name, revision, weights=weights)
    if hosts.in_step():
        raise UserError(f"Several hosts cannot merge {name}. Use `reef-jax export` first.")
    if not is_run:
        return _find_adapted(path, revision)
    run = RunDirectory.existing(path)
    release = find_release(run, revision or "head")
    write = functools.partial(_write_release, run.weights, release.weights, dtype="float32")
    return ModelFolder(_cached(f"{release.weights}", write), str(path), release.id)


def _find_adapted(folder: Path, revision: str | None) -> ModelFolder:
    """An adapter with its base. Its revision is its hash, and after an @ any that its base has."""
    if revision == peft_adapter.tensors_hash(folder):
        write = functools.partial(_write_as_pinned_by_tensors, folder)
        return ModelFolder(_cached(f"{revision}", write), str(folder), revision)
    peft_adapter.check_plain_lora(folder, peft_adapter.read_adapter_config(folder))
    own_hash = peft_adapter.adapter_hash(folder)
    pinned_hash, _, base_revision = (revision or own_hash).partition("@")
    if pinned_hash != own_hash:
        raise UserError(f"The adapter in {folder} has changed since a run began with it.")
    base = _base_of(folder, base_revision, weights=False)
    write = functools.partial(_write_adapted, folder, base.revision)
    merged = _cached(f"{own_hash} {folder_stamp(base)}", write)
    pinned = f"{own_hash}@{base.revision}" if base.revision else own_hash
    return ModelFolder(merged, str(folder), pinned)


def _base_of(adapter: Path, revision: str | None = None, *, weights: bool = True) -> ModelFolder:
    config = peft_adapter.read_adapter_config(adapter)
    name = config.get("base_model_name_or_path") or ""
    return find_base(name, revision or config.get("revision"), weights=weights)


def _cached(key: str, write: Callable[[Path], None]) -> Path:
    """The folder that `write` fills once. `key` must cover everything that it depends on."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reef_jax" / "models"
    merged = cache / hashlib.sha256(key.encode()).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{merged}.lock"):
        if not merged.exists():
            with _staged(merged) as staging:
                write(staging)
    return merged


def _write_adapted(folder: Path, base_revision: str | None, out: Path) -> None:
    base = _base_of(folder, base_revision).path
    is_tied = read_architecture(base).tied
    model = peft_adapter.MergedModel(folder, open_with_tower(base), is_tied=is_tied)
    _write_model(out, base, model, "float32", **model.config_changes)
    peft_adapter.apply_own_settings(folder, out, model.vocabulary)


def _write_as_pinned_by_tensors(folder: Path, out: Path) -> None:
    base = _base_of(folder).path
    tensors = peft_adapter.merged_as_pinned_by_tensors(folder, open_language_model(base))
    _write_model(out, base, tensors, "float32")


def _verified(tensors: TensorFolder, content_hash: str) -> TensorFolder:
    if tensors.content_hash() != content_hash:
        raise UserError(
            f"The tensors in {tensors.folder} are not those that the release names (sha256 "
            f"{content_hash[:12]}). They were changed or damaged; restore them from a copy."
        )
    return tensors


def export_release(root: Path, release: Release, out: str, *, adapter: bool, dtype: str) -> None:
    """Exports a release. `out` appears only when it is whole, and nothing is overwritten."""
    target = Path(out).expanduser().resolve()
    weights = release.weights
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder. Choose another.")
    if adapter and not weights.lora:
        raise UserError("This run trained all parameters, so it has no adapter. Omit --adapter.")
    with _staged(target) as staging:
        if adapter and weights.lora and weights.tensors_hash:
            stored = open_stored(root, weights.tensors_hash)
            if SCORE_HEAD in stored.shapes:
                raise UserError("A reward model is exported whole. Omit --adapter.")
            _write_adapter(staging, weights.base, stored, weights.lora, dtype)
        else:
            _write_release(root, weights, staging, dtype=dtype)


@contextlib.contextmanager
def _staged(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        staging = Path(scratch, "export")
        staging.mkdir()
        yield staging
        staging.replace(target)


def _write_release(root: Path, weights: ReleaseWeights, out: Path, *, dtype: str) -> None:
    model, extra = open_release(root, weights)
    tensors = _merged(model, extra, weights.lora) if extra and weights.lora else model
    base = weights.base
    settings = find_base(base.name, base.revision, weights=bool(base.tower_parameters)).path
    trained = extra or model
    if SCORE_HEAD in trained.shapes:
        _write_classifier(out, settings, tensors, trained.read(SCORE_HEAD), dtype)
    else:
        _write_model(out, settings, tensors, dtype)


def _write_classifier(
    out: Path, base_folder: Path, tensors: NamedTensors, score: np.ndarray, dtype: str
) -> None:
    """Writes a reward model as a sequence classifier with one label. It reads only text."""
    kept = (
        each for each in tensors if each[0] not in (HEAD, SCORE_HEAD) and not is_of_tower(each[0])
    )
    config = exported_config(base_folder)
    model_class = read_architecture(base_folder).family.model_class
    config["architectures"] = [model_class.replace("ForCausalLM", "ForSequenceClassification")]
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    _write_folder(out, base_folder, itertools.chain(kept, [(SCORE_HEAD, score)]), config, dtype)


def _merged(base: TensorFolder, adapter: TensorFolder, lora: Lora) -> NamedTensors:
    for name, tensor in base:
        down = name.removesuffix("weight") + "lora_A.weight"
        up = name.removesuffix("weight") + "lora_B.weight"
        if down in adapter.shapes:
            change = adapter.read(up) @ adapter.read(down) * (lora.alpha / lora.rank)
            tensor = tensor.astype(np.float32) + change
        yield name, tensor


def _write_model(
    out: Path, base_folder: Path, tensors: NamedTensors, dtype: str, **config_changes: object
) -> None:
    if reads_images(base_folder):
        tensors = nested_models.nested_tensors(base_folder, tensors)
        config = nested_models.nested_config(base_folder, config_changes, dtype)
    else:
        config = exported_config(base_folder) | config_changes
    _write_folder(out, base_folder, tensors, config, dtype)


def _write_folder(
    out: Path, base_folder: Path, tensors: NamedTensors, config: dict[str, Any], dtype: str
) -> None:
    write_tensors(out, ((name, tensor.astype(dtype)) for name, tensor in tensors))
    copy_settings(base_folder, out)
    config = config | {"dtype": dtype, "torch_dtype": dtype}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _write_adapter(
    out: Path, base: BaseModel, adapter: TensorFolder, lora: Lora, dtype: str
) -> None:
    prefix = "base_model.model.model."
    # The base's layout decides the tensors' names, so without it there is no export.
    base_folder = find_base(base.name, base.revision, weights=False).path
    if is_multimodal(base_folder):
        prefix += f"{nested_models.language_module(base_folder)}."
    if base.revision and Path(base.name).is_dir():
        # The base is an earlier stage, whose tokenizer and template may be found nowhere else.
        copy_settings(base_folder, out)
        (out / "config.json").unlink()
    renamed = ((prefix + name.removeprefix("model."), each.astype(dtype)) for name, each in adapter)
    save_file(out / "adapter_model.safetensors", renamed)
    # A linear attention layer's projections have other names than those that select them.
    adapted = {name.split(".")[-3] for name in adapter.shapes}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": [*lora.targets, *sorted(adapted - {*lora.targets})],
        "bias": "none",
        "inference_mode": True,
    }
    if reads_images(base_folder):  # A tower's projections may be named as the decoder's are.
        config["exclude_modules"] = nested_models.TOWER_MODULES
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
