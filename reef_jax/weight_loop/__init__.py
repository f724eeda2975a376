"""Recipes that move weights, and the loop that runs them."""
