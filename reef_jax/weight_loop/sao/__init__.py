"""SAO (arXiv:2607.07508): one rollout for each prompt, with a critic for its baseline."""
