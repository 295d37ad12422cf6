"""The one transformation under every rule, its state, and batching by shape."""
