"""What answers requests: a model in batches, or another party's env through `reset` and `step`."""
