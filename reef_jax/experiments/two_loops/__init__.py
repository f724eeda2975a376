"""The harness loop against the weight loop, at an equal budget of rollouts."""
