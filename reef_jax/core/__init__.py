"""Plain records, config handling, chat formats and errors. Never imports JAX."""
