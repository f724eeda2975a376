"""Judges of served turns, and the gate that admits a release. Never imports JAX."""
