"""Advantages, batches, losses and the step."""
