"""Stable-Baselines3 learners, fictitious play and reference policies."""
