"""The KV cache, the decode loop and the scheduler that feeds it."""
