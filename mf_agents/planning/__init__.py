"""Solvers for a known model: Nash equilibria, social optima and stage games."""
