"""The Wasserstein ball and the adversarial ball."""
