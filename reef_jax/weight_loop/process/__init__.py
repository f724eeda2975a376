"""Step-level rewards beside the outcome (arXiv:2402.03300, section 4.1.3)."""
