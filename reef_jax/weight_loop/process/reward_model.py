"""A process reward model: trained on labelled steps before the policy is, and then frozen."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core import preemption
from reef_jax.core.chat import Chat
from reef_jax.core.errors import RunError
from reef_jax.core.records import Sample
from reef_jax.learning.scalar_model import ScalarLearner
from reef_jax.model.decoder import Weights
from reef_jax.store.metrics import Board
from reef_jax.tasks.labelled_steps import Labelled
from reef_jax.tasks.prompts import shuffled_slice
from reef_jax.weight_loop.process.steps import Solution

SAVE_EVERY = 20


@dataclass
class RewardModel:
    config: ConfigDict
    chat: Chat
    learner: ScalarLearner
    params: Weights

    def __call__(self, solutions: Sequence[Solution]) -> list[list[float]]:
        """2p - 1, where p is its probability that the step is right."""
        samples = [self._sample(solution) for solution in solutions]
        logits = self.learner.predict(self.params, samples)
        return [
            np.tanh(x[np.array(s.mask)] / 2).tolist() for x, s in zip(logits, samples, strict=True)
        ]

    def train(self, data: Sequence[Labelled], folder: Path, board: Board) -> None:
        """Or takes up its last checkpoint in `folder`."""
        config, settings, state, done = (
            self.config,
            self.config.prm,
            self.learner.init(self.params),
            0,
        )
        with contextlib.closing(Checkpoints(folder, keep=1)) as saves:
            if latest := saves.latest_step():
                state, done = saves.restore(latest, state)[0], latest
            for step in tqdm(range(done + 1, settings.steps + 1), "Reward model", unit="step"):
                batch = shuffled_slice(
                    data, config.seed, (step - 1) * settings.batch_size, settings.batch_size
                )
                samples = [self._sample(Solution(e.task, e.steps), e.labels) for e in batch]
                state, report = self.learner.update(state, samples)
                if not report["applied"]:
                    raise RunError("The reward model has diverged. Lower prm.learning_rate.")
                board.draw(step, {"prm/loss": report["loss"]})
                is_stopping = preemption.requested.is_set()
                if step == settings.steps or step % SAVE_EVERY == 0 or is_stopping:
                    saves.save(step, state, {})
                if is_stopping:
                    raise preemption.PreemptedError
        self.params = state.params

    def _sample(self, solution: Solution, labels: Sequence[bool] = ()) -> Sample:
        """A step is read at the position after its line break, which has seen it and no more."""
        prompt = self.chat.encode_text(f"{solution.task.question.strip()}\n")
        lines = [self.chat.encode_plain(f"{step}\n") for step in solution.steps]
        tokens = (*(token for line in lines for token in line), 0)
        mask, targets = np.zeros(len(tokens), bool), np.zeros(len(tokens))
        mask[np.cumsum(list(map(len, lines)))] = True
        targets[mask] = labels or 0.0
        return Sample(0, prompt, tokens, (0.0,) * len(tokens), 1.0, targets.tolist(), mask.tolist())
