"""Recipes that move weights. Every config holds their keys, so they import JAX only to run."""
