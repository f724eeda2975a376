"""The shipped configs. Each module has a `get_config()`; `base` documents every key."""
