"""Markov games with rich observations, their exact evaluation and environments."""
