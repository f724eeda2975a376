"""The training loop: gather, update, log, publish, save. The clocks and files are here.

Within a step the order is release, metrics, checkpoint. A restart goes back to the last checkpoint,
drops the later metrics and takes those steps again, with the same result.
"""

import contextlib
import dataclasses
import logging
import time
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from reef_jax.checkpoints.audit import audit
from reef_jax.checkpoints.training import Checkpoints
from reef_jax.core import preemption
from reef_jax.core.errors import RunError, UserError
from reef_jax.core.records import Metrics
from reef_jax.learning.learner import Learner, TrainState
from reef_jax.model.decoder import Weights
from reef_jax.store.files import read_json, write_json
from reef_jax.store.metrics import MetricsLog
from reef_jax.store.run_directory import RunDirectory
from reef_jax.tasks.splits import eval_names, set_label
from reef_jax.weight_loop.evaluation import Evaluation, Evaluator, compare_sets
from reef_jax.weight_loop.profiling import traced_on_demand
from reef_jax.weight_loop.publishing import Publisher
from reef_jax.weight_loop.recipe import Gathered, Recipe
from reef_jax.weight_loop.rollouts import Group
from reef_jax.weight_loop.saving import restore_training, save_training

logger = logging.getLogger(__name__)

SHOWN_REPLIES = 4
STEPS_BEFORE_WARNING = 5


@dataclass
class Progress:
    """With the train state and the recipe's memory, all that a checkpoint holds."""

    release: str  # The newest one that training made or took up.
    step: int = 0
    cursor: int = 0
    version: int = 0  # Updates applied.
    non_finite_streak: int = 0


def take_step(
    recipe: Recipe, learner: Learner, state: TrainState, cursor: int
) -> tuple[TrainState, Gathered, Metrics]:
    """One whole step. `reef-jax bench` times this same function."""
    started = time.perf_counter()
    gathered = recipe.gather(learner.weights(state), cursor)
    sampled = time.perf_counter()
    state, learned = learner.update(state, gathered.samples)
    recipe.note_updates(int(learned["updates/applied"]))
    ended = time.perf_counter()
    timing = {
        "time/update": ended - sampled,
        "time/step": ended - started,
        "speed/tokens_per_s": gathered.metrics["tokens/sampled"] / (ended - started),
    }
    return state, gathered, gathered.metrics | learned | timing


def non_finite_streak(before: int, metrics: Metrics, step: int, limit: int) -> int:
    streak = 0 if metrics["updates/applied"] else before + bool(metrics["updates/non_finite"])
    if streak >= limit:
        raise RunError(
            f"The gradient was not finite in {streak} steps in a row, up to step {step}. None of "
            "them changed the weights. Check the scale of the rewards, or lower "
            "optimizer.learning_rate."
        )
    return streak


class TrainingLoop:
    def __init__(
        self,
        config: ConfigDict,
        run: RunDirectory,
        recipe: Recipe,
        learner: Learner,
        evaluator: Evaluator | None,
        publisher: Publisher,
        params: Weights,
    ) -> None:
        self._config, self._run, self._recipe = config, run, recipe
        self._learner, self._publisher = learner, publisher
        self._evaluator = evaluator if evaluator and evaluator.prompts else None
        self._first = publisher.first(params, recipe.companions())
        self._state, self._progress = learner.init(params), Progress(self._first.id)
        self._steps_without_spread = 0

    def run(self) -> dict[str, Any]:
        """Trains up to `config.steps`, from the last checkpoint if any, and returns the summary."""
        config, run = self._config, self._run
        with (
            preemption.listening(),
            contextlib.closing(Checkpoints(run.checkpoints, keep=config.checkpoint.keep)) as saves,
        ):
            if (step := saves.latest_step()) is not None:
                logger.info("Resuming after step %d.", step)
                self._state, saved = restore_training(saves, step, self._state, self._recipe)
                self._progress = Progress(**saved)
            elif run.summary_file.exists() and read_json(run.summary_file)["steps"]:
                raise UserError(
                    f"{run.path} holds a finished run whose checkpoints are gone, and starting "
                    "again would overwrite its metrics. Choose another --workdir."
                )
            log = MetricsLog(run.metrics_file, run.tensorboard, resume_after=self._progress.step)
            self._recipe.prepare(log.board)
            if self._progress.step == 0 and self._evaluator:
                log.board.draw(0, self._first_evaluation())
            if self._progress.step < config.steps:
                run.summary_file.unlink(missing_ok=True)
                self._take_up_rollback()
                self._train(log, saves)
            if self._evaluator and not run.evaluation_file(self._progress.step).exists():
                log.board.draw(self._progress.step, self._evaluate())
        summary = self._summary()
        write_json(run.summary_file, summary)
        return summary

    def _save(self, saves: Checkpoints) -> None:
        self._run.push()  # A checkpoint must never be ahead of the log and the releases.
        progress = dataclasses.asdict(self._progress)
        save_training(saves, self._progress.step, self._state, self._recipe, progress)

    def _train(self, log: MetricsLog, saves: Checkpoints) -> None:
        config, progress = self._config, self._progress

        def is_due(every: int) -> bool:
            return progress.step == config.steps or (every > 0 and progress.step % every == 0)

        with tqdm(total=config.steps, initial=progress.step, unit="step", desc="Training") as bar:
            while progress.step < config.steps:
                gathered, metrics = self._advance(saves)
                if self._evaluator and is_due(config.eval.every):
                    with contextlib.suppress(preemption.PreemptedError):  # The step is still saved.
                        metrics |= self._evaluate()
                if is_due(config.release.every):
                    progress.release = self._publisher.publish(
                        progress.step,
                        self._state.params,
                        self._recipe.companions(),
                        metrics,
                        after=progress.release,
                    ).id
                log.write_step(progress.step, metrics)
                if gathered.groups:
                    log.board.show_text(progress.step, "samples", _transcript(gathered.groups[0]))
                if is_due(config.checkpoint.every):
                    self._save(saves)
                shown = {name: metrics.get(f"{name}/mean") for name in ("reward", "length")}
                bar.set_postfix(shown, refresh=False)
                bar.update()

    def _advance(self, saves: Checkpoints) -> tuple[Gathered, Metrics]:
        progress = self._progress
        try:
            preemption.check()
            with traced_on_demand(self._run):
                self._state, gathered, metrics = take_step(
                    self._recipe, self._learner, self._state, progress.cursor
                )
        except (RunError, UserError):  # SIGTERM, or a broken verifier, costs no finished step.
            if progress.step > (saves.latest_step() or 0):
                self._save(saves)
            raise
        progress.step, progress.cursor = progress.step + 1, gathered.cursor
        progress.version += int(metrics["updates/applied"])
        progress.non_finite_streak = non_finite_streak(
            progress.non_finite_streak, metrics, progress.step, self._config.optimizer.max_skipped
        )
        self._warn_of_no_spread(metrics)
        return gathered, metrics | {"version": progress.version}

    def _warn_of_no_spread(self, metrics: Metrics) -> None:
        is_flat = metrics.get("groups/no_spread") == 1 and not self._config.process.scorer
        self._steps_without_spread = (self._steps_without_spread + 1) * is_flat
        if self._steps_without_spread == min(STEPS_BEFORE_WARNING, self._config.steps):
            logger.warning(
                "No group had any spread in its rewards for %d step(s), so they taught nothing. "
                "Check the reward with `reef-jax verify`, or use easier or harder tasks.",
                self._steps_without_spread,
            )

    def _take_up_rollback(self) -> None:
        """Training continues from the head. The optimiser's moments belong to other weights."""
        if release := self._publisher.moved_by_hand(after=self._progress.release):
            logger.info("Continuing from release %s, with a fresh optimiser.", release.id)
            self._state = self._learner.init(self._publisher.load(release.weights))
            self._progress.release = release.id

    def _first_evaluation(self) -> Metrics:
        assert self._evaluator
        if twin := self._config.eval.before_from:
            stored = RunDirectory.existing(twin).first_evaluation_for(self._run)
            write_json(self._run.evaluation_file(0), stored)
            return Evaluation(**stored).metrics()
        logger.info("Scoring %d held-out tasks.", len(self._evaluator.prompts))
        return self._evaluate()

    def _evaluate(self) -> Metrics:
        assert self._evaluator
        evaluation = self._evaluator(self._learner.weights(self._state))
        write_json(self._run.evaluation_file(self._progress.step), vars(evaluation))
        return evaluation.metrics()

    def _summary(self) -> dict[str, Any]:
        run, progress = self._run, self._progress
        scores = {"eval_size": 0, "eval_before": None, "eval_after": None}
        if self._evaluator:
            stored = (read_json(run.evaluation_file(step)) for step in (0, progress.step))
            label = set_label(eval_names(self._config.data)[0])
            scores = compare_sets(label, *(Evaluation(**content) for content in stored))
        moved = audit(run.weights, self._first, run.releases().find(progress.release))
        return {
            "steps": progress.step,
            "updates": progress.version,
            **scores,
            **self._recipe.summary(),
            "release": progress.release,
            **moved.summary(),
        }


def _transcript(group: Group) -> str:
    task = group.prompt.task
    shown = list(zip(group.rewards, group.completions, strict=True))[:SHOWN_REPLIES]
    replies = [f"[reward {reward}] {completion.text}" for reward, completion in shown]
    return "\n\n".join([f"{task.question}\n[gold {task.answer}]", *replies])
