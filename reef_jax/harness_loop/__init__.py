"""Search over an agent's files, with the model frozen. Nothing here imports JAX."""
