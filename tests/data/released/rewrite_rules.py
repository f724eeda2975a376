from reef_jax.harness_loop.patches import UnusableError
from reef_jax.harness_loop.step import Recipe
from reef_jax.harness_loop.traces import shown

from reef_jax.judging.gate import Gate


def take_step(step):
    request = f"{shown(step.training_traces())}\n\nWrite better rules for this assistant."
    try:
        tree = step.admit(step.head, {"rules.md": step.proposer.reply(request).text})
        step.gate(tree, Gate.from_config(step.config.gate))
    except UnusableError as error:
        step.skip(error)


# The second part is the episodes that its first verdict costs.
RECIPE = Recipe(take_step, lambda config, selection: config.search.batch_size + 2 * selection)
