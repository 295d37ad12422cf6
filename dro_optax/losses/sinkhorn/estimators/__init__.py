"""Ways to estimate the inner expectation of the Sinkhorn dual."""
