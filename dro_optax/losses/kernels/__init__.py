"""Where a row may move under a Sinkhorn ball."""
