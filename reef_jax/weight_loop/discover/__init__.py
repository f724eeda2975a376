"""TTT-Discover (arXiv:2601.16175) and Guidance-TTT: train while searching for one solution."""
