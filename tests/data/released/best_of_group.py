import dataclasses

from reef_jax.weight_loop.grpo import Grpo


class BestOfGroup(Grpo):
    def gather(self, weights, cursor):
        gathered, best = super().gather(weights, cursor), {}
        for sample in sorted(gathered.samples, key=lambda sample: sample.advantage):
            best[sample.group] = dataclasses.replace(sample, advantage=float(sample.advantage > 0))
        return gathered._replace(samples=list(best.values()))
