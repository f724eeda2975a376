"""A run directory, on disk or at a URL: who may write to it, and whether a config may resume it.

At a URL, the files that need a real disk (SQLite, and the logs that are appended to) are written on
process 0's disk and copied there. All other files go straight to the URL.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from etils import epath
from ml_collections import ConfigDict

from reef_jax.core import hosts, plugins
from reef_jax.core.config import (
    as_stored,
    differences,
    flatten,
    from_stored,
    given_as_objects,
    stored_values,
    with_overrides,
)
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.releases import DEFAULT_SCENARIO
from reef_jax.core.secrets import MASK, masked_config
from reef_jax.store.files import exists, read_json, write_json, write_text
from reef_jax.store.origins import store_origin
from reef_jax.store.releases import FIRST_MANIFEST, ReleaseHistory, read_release, scenario_names
from reef_jax.store.spool import Spool

logger = logging.getLogger(__name__)

PACKAGES = (
    "reef_jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "transformers",
    "datasets",
)
# The keys that a resume may change, besides those that recipes declare. They say where, how and how
# often work is done or kept, which changes a result only by rounding.
FREE = (
    "server.host",
    "server.port",
    "mesh.",
    "model.attention",
    "model.remat",
    "train.microbatch_rows",
    "train.min_row_tokens",
    "train.max_row_tokens",
    "train.logit_chunk",
    "sampling.slots",
    "server.slots",
    "server.prefill_tokens",
    "proposer.slots",
    "sampling.cache_tokens",
    "model.remat_keeps",
    "sampling.unroll",
    "sampling.overlap",
    "model.decode_attention",
    "model.experts",
    "model.replay_experts",
    "model.cuda_graphs",
    "model.triton_gemm",
    "train.max_logp_gap",
    "judge.min_accuracy",
    "records.store_all",
    # The tasks that these give are fingerprinted, so a change that matters is still refused.
    "data.encoding",
    "data.question_column",
    "data.answer_column",
    "data.image_column",
    "sandbox.parallel",
    "search.parallel",
    "checkpoint.",
    "eval.every",
    "eval.patience",
    "eval.min_gain",
    "release.every",
    "release.keep_best",
    "eval.before_from",
    "rollout.keep",
    "rollout.max_episodes",
    "reward_workers",
    "wandb.",
    "openenv.url",
    "agent.folders",
    "reward_timeout",
    "search.scorer_timeout",
    "endpoint.attempts",
    "endpoint.timeout",
    "proposer.timeout",
)
# The keys on which neither the starting model's greedy replies nor their scores depend.
AFTER_THE_START = (
    "seed",
    "steps",
    "optimizer.",
    "loss.",
    "train.",
    "rollout.prompts",
    "rollout.group_size",
    "rollout.shuffle_rewards",
    "sampling.temperature",
    "rollout.advantage",
    "rollout.whiten",
    "rollout.max_staleness",
    "search.batch_size",
    "search.select_size",
    "two_loops.arms",
)
# The defaults of `agent.tools` in `base` and `agent`, which earlier releases ended in check_answer.
DEFAULT_TOOLS = (
    ["read_file", "write_file", "list_files", "search_files", "shell", "python", "read_skill"],
    ["python", "read_skill"],
)


class RunDirectory:
    """The paths of a run's files, its lock, and its stored config."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._spool: Spool | None = None
        self.path: Any = Path(path).expanduser().resolve()
        if "://" in (url := str(path).rstrip("/")):
            if not url.startswith(("gs://", "file:///")):
                raise UserError(
                    f"{url} is a URL. A run directory must be a path, gs:// or file:///."
                )
            self.path = epath.Path(url.removeprefix("file://"))
            self._spool = Spool(url, self.path)
        self.disk: Path = self._spool.local if self._spool else self.path
        self.metrics_file = self.disk / "metrics.jsonl"
        self.tensorboard = self.disk / "tensorboard"
        self.records_file = self.disk / "records.sqlite"
        self.profile_request = self.path / "profile"
        self.config_file = self.path / "config.json"
        self.summary_file = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.compiles = self.path / "compiles"
        self.rollouts = self.path / "rollouts"
        self.weights = self.path / "weights"
        self.files = self.path / "files"
        self.searches = self.path / "search"
        self.turns = self.path / "turns"
        self.confirmations = self.path / "evaluations" / "sealed"
        self.step_scorer_file = self.path / "evaluations" / "step_scorer.json"
        self.episodes_file = self.path / "episodes.jsonl"
        self._revisions_file = self.path / "revisions.json"
        self._histories: dict[str, ReleaseHistory] = {}
        self._inherited: dict[str, Any] = {}  # What a new fork has in place of its config.json.

    @hosts.on_leader
    def push(self) -> None:
        """Brings the logs and the records of a run at a URL up to date."""
        if self._spool:
            self._spool.push()

    def _try_to_push(self) -> None:
        try:
            self.push()
        except RunError as error:
            logger.warning("%s. It is safe on this host, and will be tried again.", error)

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunDirectory":
        run = cls(path)
        if not exists(run.config_file):
            raise UserError(f"{path} is not a run directory: it has no config.json.")
        read_json(run.config_file)
        if run._spool:
            hosts.on_leader(run._spool.pull)()
        return run

    def config(self) -> ConfigDict:
        """Reads the stored config. Keys added since the run was made take their defaults.

        Its secrets are masked, unless an earlier release stored them. So show it only through
        `masked_config`, and run it only after `check_secrets_given`.
        """
        return with_overrides(stored_values(read_json(self.config_file)["config"]), {})

    def config_to_run(self, overrides: Mapping[str, Any]) -> ConfigDict:
        """The stored config with overrides, which must give all that could not be stored."""
        config = from_stored(read_json(self.config_file), overrides)
        check_secrets_given(config)
        return config

    def fork(self) -> dict[str, Any]:
        """The run that it is a fork of, as `from`, and the keys it `changed`; or else nothing."""
        return self._stored().get("fork", {})

    def inherit_from(self, parent: "RunDirectory", config: ConfigDict) -> None:
        """Makes a new run a fork, with its parent's commits and rules for splitting tasks."""
        old = parent.config()
        changed = {key: list(pair) for key, pair in _changes(old, config).items()}
        # A run that recorded no harness began before there were any, which a fork has not.
        inputs = {"harness.folder": ""} | parent.recorded()
        self._inherited = {"fork": {"from": str(parent.path), "changed": changed}, "inputs": inputs}
        commit = parent.revision_of(old.model.name, old.model.revision)
        self.keep_revision(old.model.name, old.model.revision, commit)
        for pinned, commit in hosts.on_leader(parent._revisions)().items():
            name, _, asked = pinned.rpartition("@")
            self.keep_revision(name, asked, commit)

    def _stored(self) -> dict[str, Any]:
        return read_json(self.config_file) if exists(self.config_file) else self._inherited

    def recorded(self) -> dict[str, str]:
        """Reads the fingerprints of its inputs, or nothing if the run is new."""
        return self._stored().get("inputs", {})

    @hosts.on_leader
    def revision_of(self, name: str, asked: str) -> str | None:
        """Returns the commit that a hub model's revision, such as a branch, had in this run."""
        if known := self._revisions().get(f"{name}@{asked}"):
            return known
        # An early release wrote no such file, and had no way to ask for a revision.
        firsts = (self.path / arm / "releases" / DEFAULT_SCENARIO for arm in ("", "frozen"))
        for manifest in (folder / FIRST_MANIFEST for folder in firsts if not asked):
            if manifest.exists():
                release = read_release(manifest)
                for weights in (release.weights, *release.companions.values()):
                    if weights.base.name == name:
                        return weights.base.revision
        return None

    @hosts.on_leader
    def keep_revision(self, name: str, asked: str, commit: str | None) -> None:
        if commit and commit != self.revision_of(name, asked):
            known = self._revisions() | {f"{name}@{asked}": commit}
            write_json(self._revisions_file, {"commits": known})

    def _revisions(self) -> dict[str, str]:
        return read_json(self._revisions_file)["commits"] if self._revisions_file.exists() else {}

    def is_training_run(self) -> bool:
        """Whether `run` made it, and not `serve`. Only `run` fingerprints its tasks."""
        return "data.train" in self.recorded()

    def releases(self, scenario: str = DEFAULT_SCENARIO) -> ReleaseHistory:
        """Returns a scenario's history. It is cached, since a new one lists its whole folder."""
        if scenario not in self._histories:
            if (self.path / "frozen" / "config.json").exists() and (self.path / "scores").is_dir():
                raise UserError(
                    f"{self.path} holds a comparison. Name an arm, such as {self.path / 'both'}."
                )
            root = self.path / "releases"
            self._histories[scenario] = ReleaseHistory(
                root, scenario, self.weights, self._try_to_push
            )
        return self._histories[scenario]

    def scenario_names(self) -> list[str]:
        return scenario_names(self.path / "releases")

    def evaluation_file(self, step: int) -> Path:
        return self.path / "evaluations" / f"step-{step:06d}.json"

    @hosts.on_leader
    def first_evaluation_for(
        self, other: "RunDirectory", recipe_keys: Sequence[str], name: str = ""
    ) -> dict[str, Any]:
        """Returns this run's score before training, if it is also what `other` would get.

        The runs may differ in `recipe_keys`. `name` is the file, in a run that does not keep it
        under step 0.
        """
        config = other.config()
        path = self.path / name if name else self.evaluation_file(0)
        changes = _changes(self.config(), config)
        unlike = [
            key for key in changes if not key.startswith((*FREE, *AFTER_THE_START, *recipe_keys))
        ]
        is_shown_other_tools = config.agent.tools != self.config().agent.tools
        if config.rollout.agent and is_shown_other_tools and "agent.tools" not in unlike:
            unlike.append("agent.tools")
        if self.recorded() != other.recorded():
            unlike.append("the content of the model or the tasks")
        if config.eval.temperature and "seed" in changes:
            unlike.append("seed")
        if unlike or not path.exists():
            cause = f"differs in {', '.join(unlike)}" if unlike else "has no first evaluation"
            raise UserError(f"eval.before_from: the run {self.path} {cause}. Unset that key.")
        return read_json(path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Holds the one writer's lock. The system frees it however that process ends."""
        with contextlib.ExitStack() as stack:
            self._take_lock(stack)
            yield

    @hosts.on_leader
    def _take_lock(self, stack: contextlib.ExitStack) -> None:
        lock = filelock.FileLock(self.disk / ".lock", blocking=False)
        try:
            self.disk.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is using {self.path}. Wait for it, or choose another directory."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from error
        stack.callback(lock.release)
        if self._spool:
            self._spool.pull(to_write=True)
            stack.callback(self._spool.push)

    @hosts.on_leader
    def check_resumable(
        self,
        config: ConfigDict,
        inputs: Mapping[str, str] | None = None,
        fixed: Sequence[str] | None = None,
        *,
        free: Sequence[str] = (),
    ) -> None:
        """Refuses a config that would make this another run.

        Keys in `FREE` and `free` may change, and `steps` upwards; or, given `fixed`, all but those.
        `inputs` fingerprint the model and the data. A secret is not stored, so it may change too.
        """
        check_secrets_given(config)
        if not self.config_file.exists():
            outputs = (self.metrics_file, self.summary_file, self.checkpoints, self.weights)
            if foreign := [path.name for path in outputs if path.exists()]:
                raise UserError(
                    f"{self.path} holds {', '.join(foreign)} but no config.json, so it is not a "
                    "run that can be resumed. Choose another --workdir."
                )
            return
        stored = self.config()
        changes = {
            key: change
            for key, change in _changes(stored, config).items()
            if (key in fixed if fixed else _is_binding(key, *change, free))
        }
        if config.model.revision == self.revision_of(stored.model.name, stored.model.revision):
            changes.pop("model.revision", None)
        if changes.get("server.context") == (4096, 0):  # `serve`'s default, then and now.
            del changes["server.context"]
        before = read_json(self.config_file)["inputs"]
        for key, now in (inputs or {}).items():
            if before.get(key) != now:
                changes[f"the content of {key}"] = before.get(key), now
        if changes:
            named = "; ".join(f"{key} was {a!r}, is now {b!r}" for key, (a, b) in changes.items())
            rule = "" if fixed else " Only how the work is done may change, and `steps` may rise."
            can_fork = not fixed and self.checkpoints.exists()
            fork = f", which --from={self.path} makes a fork of this one" if can_fork else ""
            raise UserError(
                f"{self.path} holds a different run: {named}.{rule} Undo the change, or choose "
                f"another --workdir{fork}."
            )

    @hosts.on_leader
    def record(
        self,
        config: ConfigDict,
        inputs: Mapping[str, str],
        fixed: Sequence[str] | None = None,
        *,
        free: Sequence[str] = (),
    ) -> None:
        """Stores the config and the plug-ins' texts, once `check_resumable` has passed them."""
        self.check_resumable(config, inputs, fixed, free=free)
        masked = masked_config(as_stored(config))
        content: dict[str, Any] = {"config": masked, "inputs": dict(inputs)}
        content["versions"] = _versions()
        if objects := given_as_objects(config):
            content["objects"] = objects
        if fork := self.fork():
            content["fork"] = fork
        # A server must be able to restart on a full disk, so nothing is written without need.
        stored = read_json(self.config_file) if self.config_file.exists() else None
        if stored != json.loads(json.dumps(content)):
            write_json(self.config_file, content)
        self._store_plugins()
        store_origin(self.path, masked)

    def _store_plugins(self) -> None:
        """Lists by its hash, and copies, every text that a plug-in has had in this run.

        A private one is only listed.
        """
        index = self.path / "plugins" / "index.json"
        known = read_json(index)["files"] if index.exists() else {}
        for reference, (file_name, text) in plugins.texts.items():
            name = f"{hashlib.sha256(text.encode()).hexdigest()[:12]}/{file_name}"
            is_private = reference in plugins.private
            if is_private:  # An earlier release copied it, or it has been closed to others since.
                for earlier in known.get(reference, ()):
                    (index.parent / earlier).unlink(missing_ok=True)
            last = known[reference][-1] if known.get(reference) else None
            if name == last:
                continue
            if last:
                logger.warning(
                    "The text of %s has changed since this run last used it. The run goes on with "
                    "the new text. If it is a reward, earlier evaluations will be made again.",
                    reference,
                )
            known[reference] = [*known.get(reference, ()), name]
            if not is_private:
                write_text(index.parent / name, text)
            write_json(index, {"files": known})


def check_secrets_given(config: ConfigDict, unused: tuple[str, ...] = ()) -> None:
    """Refuses a stored config in which a mask still stands for a secret.

    `unused` holds the starts of the keys that the command will not read.
    """
    values = flatten(config)
    masked_config(values)  # From here on, no message shows the secrets that were given.
    for key, value in values.items():
        if MASK in str(value) and not key.startswith(unused):
            raise UserError(
                f"{key} holds a secret, which a run does not store. Give it again, as in "
                f"--config.{key}=..., or give the config that the run began with."
            )


def _changes(stored: ConfigDict, config: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """Returns what differs, apart from secrets and from the default tools of earlier releases."""
    changes = differences(masked_config(stored), masked_config(config))
    tools = list(config.agent.tools)
    if tools in DEFAULT_TOOLS and list(stored.agent.tools) == [*tools, "check_answer"]:
        del changes["agent.tools"]
    return changes


def _is_binding(key: str, old: Any, new: Any, free: Sequence[str]) -> bool:
    """Whether this change would make it another run."""
    return new < old if key == "steps" else not key.startswith((*FREE, *free))


def _versions() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
