"""Builds the engine and the online learner around one copy of the base weights."""

import contextlib
import functools
import logging

from ml_collections import ConfigDict

from reef_jax.assembly.models import (
    base_dtype,
    configured_lora,
    make_learner,
    open_model,
    start_engine,
)
from reef_jax.core.config_values import NO_GATE, ONLINE_RECIPES
from reef_jax.core.endpoint import Endpoint, Scorer
from reef_jax.core.errors import Faults
from reef_jax.core.http_endpoint import HttpEndpoint
from reef_jax.core.releases import ReleaseWeights
from reef_jax.judging.labels import LabelJudge, load_examples
from reef_jax.judging.votes import Judge, Panel, VotingJudge, WithHints
from reef_jax.learning.scorer import Drift, LocalScorer
from reef_jax.model.decoder import Weights
from reef_jax.model.weights import new_adapter
from reef_jax.store.records import Records
from reef_jax.store.run_directory import RunDirectory
from reef_jax.store.scenarios import Scenarios
from reef_jax.tasks.rewards import configured_reward
from reef_jax.tasks.splits import load_held_out
from reef_jax.weight_loop.admission import Admission
from reef_jax.weight_loop.lessons import OnlineTeacher
from reef_jax.weight_loop.online import OnlineLoop
from reef_jax.weight_loop.openclaw.recipe import OpenClaw
from reef_jax.weight_loop.openclaw.teaching import Teaching
from reef_jax.weight_loop.openclaw.triage import Triage
from reef_jax.weight_loop.publishing import Publisher
from reef_jax.weight_loop.sao.critic import make_critic
from reef_jax.weight_loop.sao.served import ServedSao
from reef_jax.weight_loop.train_states import TrainStates
from reef_jax.weight_loop.updates import Committer, Trainer

logger = logging.getLogger(__name__)


class LocalModel:
    def __init__(self, config: ConfigDict, run: RunDirectory) -> None:
        """Checks all that the config names. Nothing is loaded or compiled before `start`."""
        self._config, self._run = config, run
        self._model = open_model(config, configured_lora(config), run=run)
        self._policy = self._model.policy
        self.context = self._model.served_context
        judge, judges = config.judge, config.recipe == "openclaw"
        self._examples = load_examples(judge.examples, judge.shown) if judges else ()
        self._remote_judge = None
        if judges and judge.url:
            self._remote_judge = HttpEndpoint.from_config(judge, attempts=config.endpoint.attempts)
        self._admission = Admission(config, [], None, self.open_endpoint)
        if config.recipe in ONLINE_RECIPES and config.gate.policy not in NO_GATE:
            reward, tasks = configured_reward(config), load_held_out(config.data)
            reward.check_golds(tasks)
            self._model.prompts(tasks)
            self._admission = Admission(config, tasks, reward, self.open_endpoint)
        self.identity = self._model.identity()
        self._publisher = Publisher(run, self._policy, self.identity)

    def start(self, stack: contextlib.ExitStack) -> ReleaseWeights:
        """Starts the engine, and returns the weights that a new scenario begins with."""
        config, policy = self._config, self._policy
        logger.info(
            "Loading %s, and compiling. Later starts reuse the compiles.", config.model.name
        )
        self._base = self._model.load_base(base_dtype(policy))
        if self._run.releases().head():
            self._first = self._run.releases().find("first").weights
            params = self._publisher.load(self._first) if self._first.lora else self._base
        else:
            params = new_adapter(policy, config.seed) if policy.settings.lora else self._base
            self._first = self._publisher.starting_weights(params)
        # A new adapter adds exactly 0. So this is the base model, on the policy's own compiles.
        self._frozen = self._base | params
        self._frozen_endpoint = start_engine(self._model, self._frozen, stack)
        self._engine = self._frozen_endpoint.engine
        return self._first

    def open_endpoint(self, weights: ReleaseWeights) -> Endpoint:
        if weights == self._first:
            return self._frozen_endpoint
        return self._frozen_endpoint.holding(self._base | self._publisher.load(weights))

    def learner(self, scenarios: Scenarios, records: Records, faults: Faults) -> OnlineLoop:
        config, policy, issue = self._config, self._policy, self._engine.issue
        learner, _ = make_learner(config, policy, self._base, issue)
        frozen = self._scorer_for(self._frozen)
        saves, folder, publisher = config.checkpoint, self._run.checkpoints, self._publisher
        teacher: OnlineTeacher
        companions = {}
        if config.recipe == "sao":
            critic = make_critic(config, policy, self._base, issue)
            load = functools.partial(publisher.load_companion, "critic", critic.learner.first)
            companions["critic"] = TrainStates(saves, folder / "_critic", critic.learner.init, load)
            teacher = ServedSao(config, records, critic)
        else:
            teaching = Teaching(config.openclaw, self._model.chat, frozen, self.context)
            teacher = OpenClaw(
                config.online, Triage(config.online, records, self._judge(frozen)), teaching
            )
        trainer = Trainer(
            learner,
            TrainStates(saves, folder, learner.init, lambda head: publisher.load(head.weights)),
            companions,
            teacher,
            Drift(policy, self._base, frozen, issue),
            self._admission,
            self._scorer_for,
            self._frozen_endpoint.holding,
        )
        committer = Committer(scenarios, records, self._publisher)
        return OnlineLoop(config, scenarios, records, faults, trainer, committer)

    def _judge(self, frozen: Scorer) -> Judge:
        settings = self._config.judge
        panel = Panel(self._remote_judge or self._frozen_endpoint, settings)
        judge: Judge = VotingJudge(panel)
        if settings.mode == "labels":
            encode = self._model.chat.encode_text
            judge = LabelJudge(frozen, encode, self._examples, settings.shown, settings.margin)
        return WithHints(judge, panel) if settings.hints else judge

    def _scorer_for(self, weights: Weights) -> Scorer:
        return LocalScorer(self._config.train, self._policy, weights, self._engine.issue)
