"""A weight recipe: imitate the best replies of each group (rejection sampling).

reef-jax run --config=quickstart --workdir=runs/best \
  --config.recipe=weight_recipe.py:BestOfGroup --config.best_of_group.keep=2
"""

from reef_jax import Batch, WeightRecipe


class BestOfGroup(WeightRecipe):
    keys = {"best_of_group.keep": 1}
    positive = ("best_of_group.keep",)

    def sample(self, weights, cursor):
        groups, samples = self.draw(weights, cursor), []
        for number, group in enumerate(groups):
            rewarded = [each for each in group.trajectories if (each.reward or 0) > 0]
            rewarded.sort(key=lambda each: -each.reward)
            for trajectory in rewarded[: self.config.best_of_group.keep]:
                samples += trajectory.samples(group=number, advantage=1.0)
        return Batch(samples, groups, cursor + len(groups))
