"""Recipes that search over an agent's files, with the model frozen. Never imports JAX."""
