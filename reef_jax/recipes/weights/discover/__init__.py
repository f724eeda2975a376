"""TTT-Discover (arXiv:2601.16175) and Guidance-TTT, and the shipped problems.

Each problem's file is also an example of one that a user would write.
"""
