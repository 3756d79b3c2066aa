"""Many calls at once: grids, sweeps and the tuner."""
