"""Experiments that drive the product from outside, as a user would."""
