"""Nash equilibria and social optima of a known mean-field model."""
