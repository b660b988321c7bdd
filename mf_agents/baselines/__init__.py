"""Model-free baselines, tabular and by Stable-Baselines3, and reference policies."""
