"""Iteration on a linearised copy of a model, so that its own functions are called only to correct it."""
