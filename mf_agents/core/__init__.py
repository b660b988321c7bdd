"""What every agent shares: specs, requests, the sampler, results and checkpoints."""
