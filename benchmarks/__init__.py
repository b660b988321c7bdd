"""Measurements behind the documented figures. Run one with `python -m benchmarks.NAME`."""
