"""Runs code that a model wrote, in an isolated process. Never imports JAX."""
