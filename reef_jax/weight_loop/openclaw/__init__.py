"""OpenClaw-RL (arXiv:2603.10165): whatever follows a served reply is the evidence about it."""
