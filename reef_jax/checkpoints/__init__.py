"""Training state, the weights of releases, and the audit that compares them."""
