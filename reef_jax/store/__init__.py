"""The run directory: its lock, metrics and release history. Never imports JAX."""
