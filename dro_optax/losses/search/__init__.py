"""The loss as a function of noise, and the searches on it that all families share."""
