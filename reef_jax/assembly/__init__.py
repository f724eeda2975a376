"""Builds what a config names, and imports no more. Checks on input come before any compile."""
