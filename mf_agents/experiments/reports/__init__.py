"""Tables and figures, from the records of sweeps and from policies."""
