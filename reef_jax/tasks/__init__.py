"""Task sources and the verifiers that score replies. Never imports JAX."""
