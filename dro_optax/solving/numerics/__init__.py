"""Minimisation on the host in float64. It sees only vectors, values and gradients."""
