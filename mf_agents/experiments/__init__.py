"""Runs, sweeps and reports."""
