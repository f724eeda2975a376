"""A harness recipe: the proposer reads a few episodes, and rewrites the rules.

reef-jax run --config=search --workdir=runs/rules \
  --config.recipe=harness_recipe.py:RewriteRules --config.rewrite_rules.words=30
"""

from reef_jax import HarnessRecipe, shown


class RewriteRules(HarnessRecipe):
    keys = {"rewrite_rules.words": 60}
    writes = ("rules",)

    def step(self, step):
        words = step.config.rewrite_rules.words
        request = f"Write better rules for this assistant, in at most {words} words."
        rules = step.proposer.reply(shown(step.training_traces()), request).text
        step.gate(step.admit(step.head, {"rules.md": rules}))
