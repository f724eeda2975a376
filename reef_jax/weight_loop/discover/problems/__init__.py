"""The shipped problems. Each file is also an example of one that a user would write."""
