"""Does a harness recipe help a frozen model on SVAMP, when its replies have room to finish?

reef-jax run --config=svamp_search:ace --workdir=runs/svamp_search

It varies `gepa`, or the config after the colon. The search reads MAWPS and ASDiv-A, never SVAMP.
"""

from ml_collections import ConfigDict

from reef_jax import load_config


def get_config(parent: str = "gepa") -> ConfigDict:
    config = load_config(parent)
    config.model.dtype = "bfloat16"
    config.data.train = "mawps_asdiv"
    config.data.eval = "svamp"
    config.data.eval_size = 200
    config.data.system_prompt = "Answer in one short sentence."
    config.sampling.max_new_tokens = 128
    config.search.parallel = 64
    config.server.slots = 64
    config.sampling.cache_tokens = 16_384  # Or every slot would have room for a whole context.
    return config
