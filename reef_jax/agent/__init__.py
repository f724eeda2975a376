"""The tool-using agent, and the harness files that shape it. Never imports JAX."""
