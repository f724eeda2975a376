"""Puts an update before the gate: it and the baseline answer the held-out tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ml_collections import ConfigDict

from reef_jax.core.endpoint import ChatRequest, Endpoint
from reef_jax.core.records import Prompt, Task
from reef_jax.core.releases import ReleaseWeights
from reef_jax.judging.gate import Decision, Gate, TaskScores
from reef_jax.store.scenarios import Scenario
from reef_jax.tasks.rewards import Reward


@dataclass
class Admission:
    config: ConfigDict
    tasks: Sequence[Task]
    reward: Reward | None
    open_endpoint: Callable[[ReleaseWeights], Endpoint]
    _baselines: dict[str, tuple[ReleaseWeights, TaskScores]] = field(default_factory=dict)

    def __call__(self, scenario: Scenario, candidate: Endpoint | None) -> Decision:
        """None stands for unchanged weights, which have nothing to prove."""
        gate = Gate.from_config(self.config.gate, auto="always")
        if candidate is None or gate.policy == "always":
            return replace(gate, policy="always")([], [])
        baseline = [] if gate.policy == "floor" else self._baseline(scenario)
        return gate(self._scores(candidate), baseline)

    def _baseline(self, scenario: Scenario) -> TaskScores:
        """Both sides draw the same random numbers, so stored scores are what a rerun would give."""
        weights = scenario.history.find(self.config.gate.baseline).weights
        if scenario.name not in self._baselines or self._baselines[scenario.name][0] != weights:
            head = scenario.head
            is_loaded = head.release.weights == weights
            endpoint = head.endpoint if is_loaded else self.open_endpoint(weights)
            self._baselines[scenario.name] = weights, self._scores(endpoint)
        return self._baselines[scenario.name][1]

    def _scores(self, endpoint: Endpoint) -> TaskScores:
        assert self.reward is not None
        config, scores = self.config, []
        # A few at a time, so that clients' requests do not queue behind the whole exam.
        size = max(1, config.server.slots // (2 * config.eval.samples))
        for start in range(0, len(self.tasks), size):
            tasks = list(enumerate(self.tasks[start : start + size], start))
            replies = [list(map(endpoint.submit, self._requests(*task))) for task in tasks]
            scores += [
                [self.reward(Prompt(task, ()), reply.result().text) for reply in each]
                for (_, task), each in zip(tasks, replies, strict=True)
            ]
        return scores

    def _requests(self, number: int, task: Task) -> list[ChatRequest]:
        messages = task.messages(self.config.data.system_prompt)
        samples, temperature = self.config.eval.samples, self.config.eval.temperature
        seeds = range(number * samples, (number + 1) * samples)
        return [ChatRequest(messages, temperature=temperature, seed=seed) for seed in seeds]
