"""The Sinkhorn ball, its estimators and its diagnostics."""
