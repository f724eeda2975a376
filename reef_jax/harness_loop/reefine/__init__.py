"""Reefine, after reef's recipe: a request or a failure becomes a reviewed change."""
