"""GEPA (arXiv:2507.19457): rewrite one text at a time, and keep whatever is best at something."""
