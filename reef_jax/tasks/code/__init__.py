"""Programming tasks: their formats, a generator, and the hidden tests that score them."""
