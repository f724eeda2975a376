"""The one loop, its two drivers, and what they build from a config."""
