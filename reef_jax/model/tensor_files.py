"""Folders of safetensors files, in Hugging Face's names and layout, read one tensor at a time."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Lets NumPy, and so safetensors, read bfloat16.
import numpy as np
import safetensors
import safetensors.numpy

from reef_jax.core.errors import UserError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
FILE_BYTES = 2 << 30

NamedTensors = Iterable[tuple[str, np.ndarray]]


class TensorFolder:
    def __init__(self, folder: Path, only: str | None = None) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in [folder / only] if only else _tensor_files(folder):
            with _open(path) as file:
                for name in file.offset_keys():
                    self._paths[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
        # Opened for each read, so that the pages of a large file do not stay resident.
        with _open(self._paths[name]) as file:
            return file.get_tensor(name) if index is None else file.get_slice(name)[index]

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self.read(name)) for name in sorted(self.shapes))

    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def content_hash(self) -> str:
        """Of names, types, shapes and values, however they are split into files."""
        digest = hashlib.sha256()
        for name, tensor in self:
            digest.update(f"{name} {tensor.dtype.name} {tensor.shape}\n".encode())
            digest.update(tensor.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def _tensor_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise UserError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights load."
        )
    try:
        names = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
    except (KeyError, ValueError) as error:
        raise UserError(f"{folder / INDEX_FILE} has no readable weight_map: {error}.") from error
    return [folder / name for name in sorted(names)]


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged: {error}.") from error


def write_tensors(folder: Path, tensors: NamedTensors, *, file_bytes: int = FILE_BYTES) -> None:
    """Holds only one file's tensors in memory at a time."""
    weight_map, total = {}, 0
    for number, part in enumerate(_parts(tensors, file_bytes), start=1):
        file_name = f"model-{number:05d}.safetensors"
        save_file(folder / file_name, part.items())
        weight_map.update(dict.fromkeys(part, file_name))
        total += sum(tensor.nbytes for tensor in part.values())
    if len(files := set(weight_map.values())) == 1:
        (folder / files.pop()).rename(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _parts(tensors: NamedTensors, file_bytes: int) -> Iterator[dict[str, np.ndarray]]:
    part: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > file_bytes:
            yield part
            part, size = {}, 0
        part[name] = tensor
        size += tensor.nbytes
    yield part


def save_file(path: Path, tensors: NamedTensors) -> None:
    # safetensors silently writes the wrong values for a transposed view.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
