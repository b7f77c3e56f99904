"""Plan files, the items of sweeps, input files, and what has changed in them."""
