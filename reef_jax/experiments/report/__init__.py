"""A self-contained page about any runs."""
