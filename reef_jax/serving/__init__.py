"""The HTTP service. It is handed scenarios, a record store and a learner. Never imports JAX."""
