"""`reward=model:NAME`: a run of the recipe reward_model, or a published sequence classifier."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from reef_jax.checkpoints.release_tensors import find_base, open_language_model
from reef_jax.core.endpoint import Query
from reef_jax.core.errors import ContextError, UserError
from reef_jax.core.records import Message
from reef_jax.core.releases import SCORE_HEAD
from reef_jax.learning.scorer import LocalScorer
from reef_jax.model.architecture import read_architecture, text_model_name
from reef_jax.model.policy import Policy, Weights
from reef_jax.model.runtime import prepare_runtime
from reef_jax.model.sharding import place, sharding_for
from reef_jax.model.tensor_files import TensorFolder
from reef_jax.model.weights import base_names, check_base_tensors, load_weights
from reef_jax.resources.models import for_scoring_model, make_policy, open_chat, with_proven_kernels
from reef_jax.tasks.ranked import conversation_ids, scored_at_end


def pad_id_in(folder: Path) -> int | None:
    """The padding token of a model's config, which a classifier skips at the end of a text."""
    config = json.loads((folder / "config.json").read_bytes())
    return config.get("text_config", config).get("pad_token_id")


def score_head(policy: Policy, values: np.ndarray) -> Weights:
    """A reward model's head, on every device of the policy."""
    everywhere = sharding_for(policy.settings.mesh, values.shape, (None, None))
    return {SCORE_HEAD: place(values.astype(np.float32), everywhere)}


class Classifier:
    """A frozen model that gives each conversation one number."""

    def __init__(self, config: ConfigDict, name: str) -> None:
        self._label = f"reward=model:{name}"
        if jax.process_count() > 1:
            raise UserError(
                f"{self._label} is for one host. On several, serve the model yourself, and call "
                "it from a reward function."
            )
        prepare_runtime()
        config = for_scoring_model(config)
        architecture = read_architecture(find_base(name, weights=False).path, is_classifier=True)
        folder = find_base(name).path
        self._chat = open_chat(folder, config.data)
        self._pad_id = pad_id_in(folder)
        self._context = architecture.context
        devices = jax.local_devices()[:1]
        policy = make_policy(config, architecture, self._chat.vocabulary, None, devices)
        policy = with_proven_kernels(policy)

        whole = open_language_model(folder)
        if (shape := whole.shapes.get(SCORE_HEAD)) != (1, architecture.width):
            found = f"gives {shape[0]} scores" if shape else f"has no {SCORE_HEAD}"
            raise UserError(f"{self._label} {found}. A reward model has a head with one output.")
        body = TensorFolder(
            folder, rename=lambda n: None if n == SCORE_HEAD else text_model_name(n)
        )
        check_base_tensors(policy, body)
        weights = load_weights(policy, body, base_names(policy), policy.settings.frozen_dtype)
        weights |= score_head(policy, whole.read(SCORE_HEAD))
        self._scorer: LocalScorer | None = LocalScorer(config.train, policy, weights)
        self.version = whole.content_hash()

    def scores(self, conversations: Sequence[Sequence[Message]]) -> list[float]:
        assert self._scorer
        queries = list(map(self._query, conversations))
        return [float(each.logp[-1]) for each in self._scorer(queries)]

    def close(self) -> None:
        self._scorer = None

    def _query(self, messages: Sequence[Message]) -> Query:
        ids = conversation_ids(self._chat, messages, self._pad_id)
        if len(ids) > self._context:
            raise ContextError(
                f"{self._label} reads {self._context} tokens, and a conversation has {len(ids)}. "
                "Lower sampling.max_new_tokens or data.max_prompt_tokens."
            )
        sample = scored_at_end(ids, self._chat.encode(messages[:-1]))
        return Query(sample.prompt_ids, sample.token_ids, last_only=True)
