"""Environments, the agent and its tools, `rollout` and `evaluate`. Never imports JAX."""
