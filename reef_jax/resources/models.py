"""Opens the model that a config names, with its sampler and its learner."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from ml_collections import ConfigDict

from reef_jax.checkpoints.release_tensors import (
    find_base,
    open_language_model,
    open_release,
    open_with_tower,
)
from reef_jax.core import hosts
from reef_jax.core.chat import Chat
from reef_jax.core.config import with_overrides
from reef_jax.core.config_checks import check_config
from reef_jax.core.errors import UserError
from reef_jax.core.image_processing import reads_images
from reef_jax.core.prompts import render_prompts
from reef_jax.core.records import Prompt, Task, sampling_settings
from reef_jax.core.releases import SCORE_HEAD, BaseModel, Lora
from reef_jax.learning.learner import Learner
from reef_jax.learning.scorer import LocalScorer
from reef_jax.model import weights as model_weights
from reef_jax.model.architecture import Architecture, read_architecture
from reef_jax.model.decoder import DecoderSettings
from reef_jax.model.policy import Policy, Weights, in_compute_type
from reef_jax.model.runtime import announce_model, prepare_runtime
from reef_jax.model.sharding import Issue, issue_here, make_mesh
from reef_jax.model.tensor_files import ModelFolder, TensorFolder
from reef_jax.model.vision.encoder import ImageEncoder, read_tower
from reef_jax.resources.kernels import AMPERE, choose_kernels, compute_capability, proven
from reef_jax.sampling.held_weights import HeldWeights, should_unroll
from reef_jax.sampling.local_endpoint import LocalEndpoint
from reef_jax.sampling.reply_text import keeping_first_space
from reef_jax.sampling.sampler import Sampler, default_cache_tokens
from reef_jax.sampling.slots import Decode
from reef_jax.store.heads import find_release
from reef_jax.store.run_directory import RunDirectory


@dataclass(frozen=True)
class Model:
    """A pretrained model, checked against a config. Its weights are fetched when first needed."""

    config: ConfigDict
    folder: ModelFolder
    chat: Chat
    policy: Policy
    sampler: Sampler  # Its own policy differs only in its devices.
    tower: ImageEncoder | None = None  # Both policies read pictures through it.

    @functools.cached_property
    def tensors(self) -> TensorFolder:
        tensors = open_language_model(find_base(self.folder.name, self.folder.revision).path)
        model_weights.check_base_tensors(self.policy, tensors)
        if self.tower:
            self.tower.stored_tensors()
        return tensors

    @property
    def served_context(self) -> int:
        return self.sampler.served_context(self.config.server.context)

    def identity(self) -> BaseModel:
        specs = self.policy.without_adapter().tensors.values()
        size = sum(math.prod(spec.shape) for spec in specs)
        in_tower = self.tower.parameters if self.tower else 0
        content_hash = open_with_tower(self.tensors.folder).content_hash()
        folder = self.folder
        return BaseModel(folder.name, folder.revision, content_hash, size + in_tower, in_tower)

    def prompts(self, tasks: Sequence[Task], *, are_episodes: bool = False) -> Sequence[Prompt]:
        """Refuses a task that leaves no room for its reply, which could only score 0."""
        limit = max(self.config.sampling.max_new_tokens, self.config.eval.max_new_tokens)

        def check(ids: Sequence[int]) -> None:
            self.sampler.check_fit(ids, limit)
            if are_episodes and len(ids) + limit > self.served_context:
                raise UserError(
                    f"Its {len(ids)} tokens and sampling.max_new_tokens={limit} do not fit in "
                    f"server.context={self.served_context}. Raise that, or ask for fewer new "
                    "tokens."
                )

        context = self.served_context if are_episodes else self.policy.settings.architecture.context
        return render_prompts(tasks, self.chat, self.config.data, check, room=context - limit)

    def load_base(self, dtype: Any, tensors: TensorFolder | None = None) -> Weights:
        announce_model(self.folder.name, self.policy, self.sampler.policy)
        names = model_weights.base_names(self.policy)
        return model_weights.load_weights(self.policy, tensors or self.tensors, names, dtype)


def configured_lora(config: ConfigDict) -> Lora | None:
    rank = config.model.lora_rank
    alpha = config.model.lora_alpha
    return Lora(rank, alpha or 2.0 * rank, config.model.lora_targets) if rank else None


def make_policy(
    config: ConfigDict,
    architecture: Architecture,
    usable_ids: int,
    lora: Lora | None,
    devices: Sequence[jax.Device] | None = None,
) -> Policy:
    """The policy with the kernels that the config chooses. See `with_proven_kernels`."""
    model = config.model
    if not devices and config.mesh.sampler_devices:
        devices = _split_devices(config.mesh)[0]
    mesh = make_mesh(config.mesh, architecture, **({"devices": devices} if devices else {}))
    device = mesh.devices.flat[0]
    dtype = model.dtype
    if dtype == "auto":
        lacks_bfloat16 = device.platform == "cpu" or 0 < compute_capability(device) < AMPERE
        dtype = "float32" if lacks_bfloat16 else "bfloat16"
    if model.scan_layers and len({kind.is_sparse for kind in architecture.kinds}) > 1:
        raise UserError(
            "Only some of this model's layers have experts. Set model.scan_layers=false."
        )
    settings = DecoderSettings(
        architecture,
        mesh,
        jnp.dtype(dtype),
        lora,
        remat=model.remat,
        scan=model.scan_layers,
        is_base_narrow=model.base_dtype == "bfloat16",
        remat_keeps=tuple(model.remat_keeps),
        replays_experts=model.replay_experts,
        **choose_kernels(model, architecture, device, dtype),
    )
    return Policy(settings, min(usable_ids, architecture.vocabulary))


def _split_devices(mesh: ConfigDict) -> tuple[Sequence[jax.Device], Sequence[jax.Device]]:
    """The trainer's devices, and the sampler's."""
    count = mesh.sampler_devices
    devices = jax.devices()
    if jax.process_count() > 1:
        raise UserError(
            "mesh.sampler_devices is for one host. On several, set it to 0: every device then "
            "samples and trains in turn."
        )
    if count >= len(devices):
        raise UserError(
            f"mesh.sampler_devices={count} leaves none of the {len(devices)} device(s) here to "
            "train on."
        )
    if count % max(1, mesh.tensor):
        raise UserError(
            f"mesh.sampler_devices={count} must be a multiple of mesh.tensor={mesh.tensor}."
        )
    return devices[:-count], devices[-count:]


def sampling_policy(config: ConfigDict, policy: Policy) -> Policy:
    """The policy on the sampler's own devices, if it has any. It is split no further there."""
    if not config.mesh.sampler_devices:
        return policy
    devices = _split_devices(config.mesh)[1]
    shape = policy.settings.mesh.shape
    tensor = math.gcd(shape["tensor"], len(devices))
    sizes = {"data": -1, "fsdp": math.gcd(shape["fsdp"], len(devices) // tensor), "tensor": tensor}
    return policy.changed(mesh=make_mesh(sizes, policy.settings.architecture, devices=devices))


def with_proven_kernels(policy: Policy) -> Policy:
    """The policy with only those kernels that agree with the reference on this device."""
    return dataclasses.replace(policy, settings=proven(policy.settings))


def find_for_run(name: str, asked: str, run: RunDirectory | None) -> ModelFolder:
    """The model's folder. A run keeps to its first commit, since a later one may differ."""
    revision = (run and run.revision_of(name, asked)) or asked or None
    folder = find_base(name, revision, weights=False)
    if asked and folder.revision is None:
        raise UserError(f"model.revision is for a hub id, but model.name={name} is a folder.")
    if run:
        run.keep_revision(name, asked, folder.revision)
    return folder


def open_chat(folder: Path, data: ConfigDict) -> Chat:
    """A model folder's tokenizer and template, with the config's `data` settings."""
    return Chat(
        folder,
        thinking=data.thinking,
        date=data.date,
        is_bare=not data.chat_template,
        max_image_tokens=data.max_image_tokens,
    )


def _open_tower(folder: ModelFolder, policy: Policy) -> ImageEncoder:
    """The model's vision tower, on the first of the policy's devices that this host has."""

    def fetch() -> Path:
        return find_base(folder.name, folder.revision).path

    device = policy.settings.mesh.local_devices[0]
    return ImageEncoder(folder.path, read_tower(folder.path), policy.settings.dtype, device, fetch)


def open_model(
    config: ConfigDict,
    lora: Lora | None,
    base: BaseModel | None = None,
    *,
    name: str = "",
    run: RunDirectory | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Model:
    """A release's `base`, or the model of this `name`, or the config's. `run` must be locked."""
    if base:
        folder = find_base(base.name, base.revision, weights=False)
    elif name:
        folder = find_for_run(name, "", run)
    else:
        folder = find_for_run(config.model.name, config.model.revision, run)
    architecture = read_architecture(folder.path)
    data = config.data
    chat = open_chat(folder.path, data)
    policy = with_proven_kernels(make_policy(config, architecture, chat.vocabulary, lora, devices))
    tower = _open_tower(folder, policy) if reads_images(folder.path) else None
    if tower:
        policy = dataclasses.replace(policy, images=tower)
    # Without a template, a reply goes on from the prompt's own text.
    decode = chat.decode if data.chat_template else keeping_first_space(chat.decode)
    sampler = make_sampler(config, sampling_policy(config, policy), chat.end_ids, decode)
    return Model(config, folder, chat, policy, sampler, tower)


def make_sampler(
    config: ConfigDict,
    policy: Policy,
    end_ids: tuple[int, ...],
    decode: Decode,
    device_bytes: int = 0,
) -> Sampler:
    sampling = config.sampling
    device_bytes = device_bytes or min(hosts.on_each(_device_bytes))
    is_accelerator = policy.settings.platform != "cpu"
    return Sampler(
        policy,
        end_ids,
        decode,
        sampling.slots,
        sampling.cache_tokens or default_cache_tokens(policy, device_bytes),
        unrolls=_is_on(sampling.unroll, auto=should_unroll(policy, device_bytes)),
        overlaps=_is_on(sampling.overlap, auto=is_accelerator),
    )


def _is_on(setting: str, *, auto: bool) -> bool:
    return auto if setting == "auto" else setting == "on"


def _device_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total // jax.local_device_count()


def base_dtype(policy: Policy) -> Any:
    """A base that is trained is its own float32 master copy."""
    return policy.settings.frozen_dtype if policy.settings.lora else jnp.float32


def make_learner(
    config: ConfigDict,
    policy: Policy,
    base: Weights,
    issue: Issue = issue_here,
    new_parameters: Weights | None = None,
) -> tuple[Learner, Weights]:
    """The learner, and the parameters that it starts from, which `new_parameters` join."""
    params = model_weights.new_adapter(policy, config.seed) if policy.settings.lora else base
    if new_parameters:
        params = params | new_parameters
    return Learner(config, policy, base, params, issue), params


def open_frozen(
    config: ConfigDict, run: RunDirectory | None = None, name: str = ""
) -> tuple[Model, Weights]:
    """The config's pretrained model, or that of this name, for sampling alone."""
    prepare_runtime()
    check_config(config)
    model = open_model(config, None, name=name, run=run)
    return model, model.load_base(model.policy.settings.frozen_dtype)


def open_for_sampling(
    config: ConfigDict, workdir: str | None = None, release: str = "head"
) -> tuple[Model, Weights]:
    """The config's pretrained model, or with `workdir` one of that run's releases."""
    if workdir is None:
        return open_frozen(config)
    prepare_runtime()
    check_config(config)
    directory = RunDirectory.existing(workdir)
    stored = find_release(directory, release).weights
    model = open_model(config, stored.lora, stored.base)
    tensors, adapter = open_release(directory.weights, stored)
    if SCORE_HEAD in (adapter or tensors).shapes:
        raise UserError(
            f"{workdir} holds a reward model, which writes no text. Name it in "
            f"reward=model:{workdir}."
        )
    dtype = model.policy.settings.dtype
    weights = model.load_base(model.policy.settings.frozen_dtype, tensors)
    if adapter:
        weights |= model_weights.load_weights(
            model.policy, adapter, model_weights.adapter_names(model.policy), dtype
        )
    return model, weights


def start_engine(
    model: Model,
    weights: Weights,
    stack: contextlib.ExitStack,
    room: ConfigDict | None = None,
) -> LocalEndpoint:
    """The endpoint for these weights. Its engine runs until `stack` is closed.

    `room` is the config's section that has its `slots` and `context`: by default, `server`.
    """
    config = model.config
    room = room or config.server
    sampler = dataclasses.replace(model.sampler, max_slots=room.slots)
    context = sampler.served_context(room.context)
    capacity = sampler.for_conversations(
        context=context if room.context else 0, prefill_tokens=config.server.prefill_tokens
    )
    held = HeldWeights(in_compute_type(model.policy, weights), "first")
    engine = sampler.engine(capacity, model.chat.grammars.matcher)
    stack.callback(engine.close)
    engine.start(held)
    issue = _one_at_a_time() if config.mesh.sampler_devices else engine.issue
    scorer = functools.partial(LocalScorer, config.train, model.policy, issue=issue)
    defaults = sampling_settings(config.sampling)
    return LocalEndpoint(engine, model.policy, model.chat, defaults, context, held, scorer, issue)


def _one_at_a_time() -> Issue:
    """Runs programs on their callers' threads. Two at once could deadlock in their collectives."""
    lock = threading.Lock()

    def issue(program: Any, *arguments: Any) -> Any:
        with lock:
            return jax.block_until_ready(program(*arguments))

    return issue


def for_scoring_model(config: ConfigDict) -> ConfigDict:
    """The config as a judge or a reward model reads it: with a chat template, and on one device.

    On one device it runs no collective that could deadlock with the policy's.
    """
    mesh = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1, "mesh.sampler_devices": 0}
    return with_overrides(config, mesh | {"data.chat_template": True})


def open_judge(config: ConfigDict, stack: contextlib.ExitStack) -> LocalEndpoint:
    """The endpoint of `judge.model`, or of a frozen copy of the base."""
    if jax.process_count() > 1:
        raise UserError("On several hosts, reward=judge needs judge.url.")
    own = with_overrides(
        for_scoring_model(config), {"sampling.stop": (), "sampling.min_new_tokens": 0}
    )
    prepare_runtime()
    model = open_model(own, None, name=config.judge.model, devices=jax.local_devices()[:1])
    return start_engine(model, model.load_base(model.policy.settings.frozen_dtype), stack)
