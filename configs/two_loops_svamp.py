"""With 384 rollouts to spend, is SVAMP better served by changing the harness, the weights, or both?

reef-jax run --config=two_loops_svamp --workdir=runs/two_loops_svamp

Both loops learn on MAWPS and ASDiv-A, and neither sees SVAMP. The tasks that show forgetting,
`lookups`, have their answer in the text and need no arithmetic.
"""

from ml_collections import ConfigDict

from reef_jax.configs import svamp_search


def get_config() -> ConfigDict:
    config = svamp_search.get_config("two_loops")
    config.two_loops.budget = 384
    config.two_loops.other_size = 48
    config.two_loops.prompt = "That sentence must show the calculation."
    config.sampling.temperature = 0.8
    config.rollout.prompts = 8
    config.rollout.group_size = 4
    config.loss.aggregation = "token_mean"  # seq_mean would favour short right replies.
    config.search.batch_size = 12
    config.search.select_size = 48
    config.train.logit_chunk = 128
    return config
