"""`reef-jax plan`: compiles a config for TPUs or GPUs that are not here, to see if it fits."""
