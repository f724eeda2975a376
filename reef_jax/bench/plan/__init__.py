"""`reef-jax plan`: compiles a config for a TPU slice that is not here, to see if it fits."""
