"""Reads a LoRA adapter as PEFT saves it."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from reef_jax.core.errors import UserError
from reef_jax.core.text_files import read_json_objects
from reef_jax.model.tensor_files import TensorFolder

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
STORED = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.lora_(embedding_)?([AB])(?:\.weight)?)?")
# Other starts, such as PiSSA's, rewrite the base, so the adapter is no longer the whole change.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def read_adapter_config(folder: Path) -> Any:
    return next(iter(read_json_objects(str(folder / CONFIG_FILE))), ("", {}))[1]


class Adapter:
    def __init__(self, folder: Path, base: TensorFolder) -> None:
        self.config = read_adapter_config(folder)
        _check_plain(folder, self.config)
        self._tensors = TensorFolder(folder, TENSOR_FILE)
        self._factors: dict[str, dict[str, str]] = {}
        self.replaced: dict[str, str] = {}  # Whole tensors, as of `modules_to_save`.
        for stored in self._tensors.shapes:
            found = STORED.fullmatch(stored)
            assert found
            if not (name := base.rename(found[1])):
                continue
            if found[3]:
                self._factors.setdefault(f"{name}.weight", {})[found[3]] = stored
            else:
                self.replaced[name.replace(".base_layer.", ".")] = stored
        known = {*base.shapes, "lm_head.weight"}  # A tied head is not stored.
        strangers = {*self._factors, *self.replaced} - known
        if strangers := strangers | {name for name, pair in self._factors.items() if len(pair) < 2}:
            raise UserError(
                f"The adapter in {folder} does not fit the model in {base.folder}, at "
                f"{', '.join(sorted(strangers)[:3])}. Name the base that it was trained on."
            )

    @property
    def names(self) -> set[str]:
        return {*self._factors, *self.replaced}

    def replacement(self, name: str) -> np.ndarray | None:
        return self._tensors.read(self.replaced[name]) if name in self.replaced else None

    def addition(self, name: str) -> np.ndarray | None:
        """scale·B·A, in the layout of the base's tensor."""
        if not (pair := self._factors.get(name)):
            return None
        down, up = (self._tensors.read(pair[part]).astype(np.float32) for part in "AB")
        if down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise UserError(f"The adapter's factors of {name} are not two matrices of one rank.")
        config, module = self.config, name.removesuffix(".weight")
        alphas = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in alphas if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, config.get("lora_alpha", 8))
        product = up @ down * (alpha / len(down) ** (0.5 if config.get("use_rslora") else 1))
        is_transposed = "lora_embedding" in pair["A"] or config.get("fan_in_fan_out")
        return product.T if is_transposed else product


def _check_plain(folder: Path, config: dict[str, Any]) -> None:
    for key, is_plain in (
        ("peft_type", config.get("peft_type") == "LORA"),
        ("use_dora", not config.get("use_dora")),
        ("init_lora_weights", config.get("init_lora_weights") in PLAIN_STARTS),
        ("layer_replication", not config.get("layer_replication")),
    ):
        if not is_plain:
            raise UserError(
                f"{folder / CONFIG_FILE} has {key}={config.get(key)!r}, and only plain LoRA is "
                "read. Merge the adapter with PEFT, and name the merged model."
            )
