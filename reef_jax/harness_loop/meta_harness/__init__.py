"""Meta-Harness (arXiv:2603.28052): a proposer that reads all of history, and writes whole trees."""
